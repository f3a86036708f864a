//! The int8 trunk on disk: a file for each matrix, so making it resumes and damage stays local.
//!
//! A file is a header of 4 KiB and then the matrix as it lies in memory.

use std::cell::RefCell;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::checkpoint::{Checkpoint, Identity, tensors};
use crate::io::system::{free_disk_bytes, show_bytes};
use crate::io::{
    ALIGNMENT, DirectFile, Extent, create_private_dir, remove_abandoned_parts, write_atomically,
};
use crate::kernels::{Matrix, Precision};

const MAGIC: [u8; 8] = *b"MRINT8\0\0";
/// Rises when the layout or the rounding changes.
const VERSION: u64 = 1;
/// The unit of reading and of hashing. Part of the format.
const PIECE_BYTES: usize = 4 << 20;
/// Left free on the drive, if the trunk is at least this large itself.
const SPARE_BYTES: u64 = 1 << 30;

/// Little-endian, like every machine that we run on.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u64,
    identity: [u8; 32],
    rows: u64,
    columns: u64,
    /// The source file's size, and its time of change in seconds and nanoseconds. The identity only
    /// samples the weights, and would miss that a damaged shard has been replaced.
    source: [u64; 3],
    /// XXH3 of the pieces' XXH3 hashes.
    checksum: u64,
}

pub struct Int8Store<'a> {
    checkpoint: &'a Checkpoint,
    identity: Identity,
    /// Where files may be, the preferred place first.
    directories: Vec<PathBuf>,
    target: RefCell<Target>,
}

enum Target {
    Undecided,
    Directory(PathBuf),
    Nowhere,
}

impl<'a> Int8Store<'a> {
    pub fn new(checkpoint: &'a Checkpoint, home: Option<&Path>) -> Result<Self> {
        let identity = checkpoint.identity()?;
        let beside =
            checkpoint.welcomes_derived_files().then(|| checkpoint.directory().join("millrace"));
        let at_home = home.map(|home| home.join("models").join(&identity.to_string()[..16]));
        let directories =
            beside.into_iter().chain(at_home).map(|ours| ours.join("trunk-int8")).collect();
        Ok(Self { checkpoint, identity, directories, target: RefCell::new(Target::Undecided) })
    }

    /// The stored matrix, unless it is absent, stale or damaged.
    pub fn load(&self, name: &str) -> Result<Option<Matrix>> {
        let shape = &self.checkpoint.tensor(name).0.shape;
        for path in self.directories.iter().map(|directory| directory.join(name)) {
            let Ok(file) = DirectFile::open(&path) else { continue };
            let mut matrix = Matrix::zeros(Precision::Int8, shape[0], shape[1])?;
            match self.read(name, &file, &mut matrix) {
                Ok(true) => return Ok(Some(matrix)),
                Ok(false) => {}
                Err(_) => tracing::warn!("{} is damaged; making it again", path.display()),
            }
        }
        Ok(None)
    }

    /// Returns false if the file belongs to other weights or another format version.
    fn read(&self, name: &str, file: &DirectFile, matrix: &mut Matrix) -> Result<bool> {
        let stored: Header = bytemuck::pod_read_unaligned(&file.read_vec(0, size_of::<Header>())?);
        if stored != self.header(name, stored.checksum)? {
            return Ok(false);
        }
        let read_piece = |(index, piece): (usize, &mut [u8])| {
            file.read(
                Extent::covering((ALIGNMENT + index * PIECE_BYTES) as u64, piece.len()),
                piece,
            )?;
            Ok(xxh3_64(piece))
        };
        let hashes = matrix
            .bytes_mut()
            .par_chunks_mut(PIECE_BYTES)
            .enumerate()
            .map(read_piece)
            .collect::<Result<Vec<_>>>()?;
        ensure!(xxh3_64(bytemuck::cast_slice(&hashes)) == stored.checksum, "wrong checksum");
        Ok(true)
    }

    /// Keeps a matrix for later starts, or says once why it cannot.
    pub fn save(&self, name: &str, matrix: &Matrix) {
        let mut target = self.target.borrow_mut();
        if matches!(*target, Target::Undecided) {
            *target = self.choose_target();
        }
        if let Target::Directory(directory) = &*target
            && let Err(error) = self.write(&directory.join(name), name, matrix)
        {
            note_not_kept(&format!("{}: {error}", directory.display()));
            *target = Target::Nowhere;
        }
    }

    fn write(&self, path: &Path, name: &str, matrix: &Matrix) -> io::Result<()> {
        let hashes: Vec<u64> = matrix.bytes().par_chunks(PIECE_BYTES).map(xxh3_64).collect();
        let mut header =
            bytemuck::bytes_of(&self.header(name, xxh3_64(bytemuck::cast_slice(&hashes)))?)
                .to_vec();
        header.resize(ALIGNMENT, 0);
        write_atomically(path, |out| {
            out.write_all(&header).and_then(|()| out.write_all(matrix.bytes()))
        })
    }

    fn header(&self, name: &str, checksum: u64) -> io::Result<Header> {
        let (tensor, place) = self.checkpoint.tensor(name);
        let source = place.file.metadata()?;
        Ok(Header {
            magic: MAGIC,
            version: VERSION,
            identity: self.identity.0,
            rows: tensor.shape[0] as u64,
            columns: tensor.shape[1] as u64,
            source: [source.len(), source.mtime() as u64, source.mtime_nsec() as u64],
            checksum,
        })
    }

    fn choose_target(&self) -> Target {
        let mut refusals = Vec::new();
        for directory in &self.directories {
            match self.check_room(directory) {
                Ok(()) => {
                    tracing::info!(
                        "making the int8 trunk; {} keeps it for later starts",
                        directory.display()
                    );
                    return Target::Directory(directory.clone());
                }
                Err(cause) => refusals.push(format!("{}: {cause}", directory.display())),
            }
        }
        note_not_kept(&if refusals.is_empty() {
            "no home directory".into()
        } else {
            refusals.join("; ")
        });
        Target::Nowhere
    }

    fn check_room(&self, directory: &Path) -> Result<()> {
        create_private_dir(directory)?;
        remove_abandoned_parts(directory);
        tempfile::tempfile_in(directory)?;
        let spine = tensors::trunk(&self.checkpoint.config)
            .filter(|tensor| tensor.role == tensors::Role::Spine);
        let absent = spine.filter(|tensor| !directory.join(&tensor.name).exists());
        let needed: u64 = absent
            .map(|tensor| {
                (ALIGNMENT + Precision::Int8.matrix_bytes(tensor.shape[0], tensor.shape[1])) as u64
            })
            .sum();
        let needed = needed + needed.min(SPARE_BYTES);
        match free_disk_bytes(directory) {
            Some(free) if free < needed => {
                anyhow::bail!("{} free of the {} needed", show_bytes(free), show_bytes(needed))
            }
            _ => Ok(()),
        }
    }
}

fn note_not_kept(cause: &str) {
    tracing::warn!(
        "the int8 trunk cannot be kept on disk ({cause}), so it is made at each start. To keep it, \
         set MILLRACE_HOME to a writable directory with room"
    );
}
