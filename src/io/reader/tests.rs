use std::fs;

use super::*;

/// Every reader that this system allows; emulators refuse io_uring.
fn readers() -> Vec<Reader> {
    [ReaderKind::Threads, ReaderKind::Auto].map(|kind| Reader::new(kind).unwrap()).into()
}

fn sample(bytes: usize) -> (tempfile::NamedTempFile, Vec<u8>, Arc<DirectFile>) {
    let temporary = tempfile::NamedTempFile::new().unwrap();
    let content: Vec<u8> = (0..bytes).map(|at| (at * 31 + at / 251) as u8).collect();
    fs::write(&temporary, &content).unwrap();
    let file = Arc::new(DirectFile::open(temporary.path()).unwrap());
    (temporary, content, file)
}

fn request(tag: usize, file: &Arc<DirectFile>, ranges: &[(usize, usize)]) -> Request {
    let extent = |&(start, bytes)| (Arc::clone(file), Extent::covering(start as u64, bytes));
    let room = ranges.iter().map(|&(_, bytes)| Extent::room_for(bytes)).sum();
    Request { tag, extents: ranges.iter().map(extent).collect(), buffer: Pages::new(room).unwrap() }
}

#[test]
fn unaligned_extents_arrive_whole_up_to_the_last_byte_of_the_file() {
    let (_keep, content, file) = sample(300_007);
    let ranges = |tag: usize| [(tag * 1001, 9000 + tag), (300_006 - tag * 7, 1 + tag * 7)];
    for mut reader in readers() {
        // More requests than either reader runs at once.
        (0..200).for_each(|tag| reader.submit(request(tag, &file, &ranges(tag))));
        let mut tags = Vec::new();
        while let Some(Completion { request, outcome }) = reader.wait() {
            outcome.unwrap();
            let mut buffer = &request.buffer[..];
            for ((_, extent), (start, bytes)) in request.extents.iter().zip(ranges(request.tag)) {
                assert_eq!(buffer[extent.wanted()], content[start..start + bytes]);
                buffer = &buffer[extent.span_bytes()..];
            }
            tags.push(request.tag);
        }
        tags.sort_unstable();
        assert_eq!(tags, Vec::from_iter(0..200), "{}", reader.name());
    }
}

#[test]
fn an_early_end_of_file_is_an_error_that_names_the_file() {
    for mut reader in readers() {
        for length in [0, 4096, 10_001] {
            let (temporary, _, file) = sample(50_000);
            temporary.as_file().set_len(length).unwrap();
            reader.submit(request(0, &file, &[(100, 20_000)]));
            let message = reader.wait().unwrap().outcome.unwrap_err().to_string();
            assert!(message.contains(temporary.path().to_str().unwrap()), "{message}");
            assert!(message.contains("cut short"), "{message}");
        }
    }
}

#[test]
fn a_direct_read_that_is_refused_goes_on_buffered() {
    // A misaligned offset draws the same refusal as a filesystem without direct I/O.
    for mut reader in readers() {
        let (_keep, content, file) = sample(50_000);
        let extents = vec![(file, Extent { offset: 13, lead: 0, end: 5000 })];
        reader.submit(Request { tag: 0, extents, buffer: Pages::new(8192).unwrap() });
        let Completion { request, outcome } = reader.wait().unwrap();
        outcome.unwrap();
        assert_eq!(request.buffer[..5000], content[13..5013]);
    }
}
