use super::*;

fn open(name: &str, bytes: &[u8], names: &[&str]) -> Result<Table> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), bytes).unwrap();
    Table::open(
        Input::open(&directory.path().join(name))?,
        &Vec::from_iter(names.iter().map(|name| name.to_string())),
    )
}

fn texts(name: &str, bytes: impl AsRef<[u8]>, names: &[&str]) -> Vec<String> {
    let table = open(name, bytes.as_ref(), names).unwrap();
    table.read().map(|row| table.text(&row.unwrap().cells.unwrap())).collect()
}

const CLEAN: &str =
    "id,memo,amount\n007,\"Café, \"\"Le Pont\"\"\",-12.50\n8,\"two\nlines €\",3\n9,rent,4\n";

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let semicolons =
        "id;memo;amount\n007;\"Café, \"\"Le Pont\"\"\";-12.50\n8;\"two\nlines €\";3\n9;rent;4\n";
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(bytes));
    let saved: [Vec<u8>; 15] = [
        semicolons.into(),
        semicolons.replace(';', "\t").into(),
        format!("sep=;\n{semicolons}").into(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").into(),
        utf16(&format!("\u{feff}{}", semicolons.replace(';', "\t")), u16::to_le_bytes),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        encoding_rs::WINDOWS_1252.encode(CLEAN).0.into(),
        format!("\n,,\n{}\n \n,,", CLEAN.replace("\n9", "\n\n,,\n9")).into(),
        format!("Ledger, March 2026\n{CLEAN}").into(),
        format!("Ledger;;\nAccount:;12;\n\n{semicolons}").into(),
        CLEAN.replace("id,memo", "ID, Memo ").into(),
        CLEAN.trim_end().into(),
        CLEAN.replace('é', "e\u{301}").replace("Le P", "Le\u{a0}P").into(),
    ];
    assert_eq!(texts("a.csv", CLEAN, &["memo"]), ["Café, \"Le Pont\"", "two\nlines €", "rent"]);
    assert_eq!(texts("a.csv", CLEAN, &[])[2], "id: 9\nmemo: rent\namount: 4");
    for names in [&["memo"][..], &[]] {
        for (number, bytes) in saved.iter().enumerate() {
            assert_eq!(
                texts("a.csv", bytes, names),
                texts("a.csv", CLEAN, names),
                "variant {number}"
            );
        }
    }
}

#[test]
fn commas_that_are_not_delimiters_stay_in_their_cells() {
    assert_eq!(
        texts("a.csv", "memo;sum\nrent;1,50\nfuel;2,75\n", &[]),
        ["memo: rent\nsum: 1,50", "memo: fuel\nsum: 2,75"]
    );
    for (name, text, names) in [
        ("a.csv", "memo\nrent, May\nfuel, van\n", &["Memo"][..]),
        ("a.txt", "rent, May\r\n\r\nfuel, van", &[]),
        ("a.txt", "rent, May\nfuel, van", &["text"]),
    ] {
        assert_eq!(texts(name, text, names), ["rent, May", "fuel, van"]);
    }
    assert_eq!(
        texts("a.jsonl", "{\"Memo\": \"a\", \"n\": 1.50}\n\n{\"n\": null, \"Memo\": \"b\"}", &[]),
        ["memo: a\nn: 1.50", "memo: b"]
    );
}

#[test]
fn what_cannot_be_read_for_certain_is_refused_with_its_cause() {
    let cases: [(&str, &[u8], &[&str], &str); 10] = [
        ("a.csv", b"id,memo\r\n1,a\r\n\r\n2,b,c\r\n3,d", &["memo"], "line 4 of"),
        ("a.csv", b"id,memo\n1,a,b\n2,b,c\n3,d,e", &["memo"], "has 3 cells"),
        ("a.csv", b"id,memo\n1,\"a\n2,b\n3,\"c\"\n", &["memo"], "opens a quote"),
        ("a.csv", b"memo\nrent, May\nfuel, van\n", &[], "a title or the header"),
        ("a.csv", b"id,memo\n1,a", &["note"], "one of: id, memo"),
        ("a.csv", b"memo,MEMO\n1,a", &["Memo"], "several columns"),
        ("a.csv", b"memo\ncaf\xc3\xa9\ncaf\xe9", &[], "line 3 is not UTF-8"),
        ("a.csv", b"PK\x03\x04", &[], "workbook"),
        ("a.csv", b"id,memo\n", &[], "no rows"),
        ("a.json", b"[\n1\n]", &[], "not JSON Lines"),
    ];
    for (name, bytes, names, cause) in cases {
        let error =
            open(name, bytes, names).err().map(|error| error.to_string()).unwrap_or_default();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn cells_come_back_as_typed_and_none_runs() {
    let written = |input: &str, text: &str, output: &str| {
        let table = open(input, text.as_bytes(), &[]).unwrap();
        let writer =
            Writer::new(&table, Path::new(output), vec!["label".into(), "p".into()], false);
        let mut out = writer.header().unwrap();
        table.read().for_each(|row| {
            writer.write(&mut out, &row.unwrap(), &[Cell::Text("=a"), Cell::Number(0.5)]).unwrap()
        });
        String::from_utf8(out).unwrap()
    };
    assert_eq!(
        written("a.csv", "\u{feff}Label;@b\n007; =1+1\n-1.234,50;-x", "b.csv"),
        "\u{feff}Label;'@b;millrace_label;millrace_p\n007;' =1+1;'=a;0.500000\n-1.234,50;'-x;'=a;0.500000\n"
    );
    assert_eq!(
        written("a.txt", "a;=1+1", "b.csv"),
        "text,label,p\n\"a;=1+1\",\"'=a\",\"0.500000\"\n"
    );
    assert_eq!(
        written("a.jsonl", "{\"n\": 1.50 }\n{}", "b.jsonl"),
        "{\"n\": 1.50,\"label\":\"=a\",\"p\":0.500000}\n{\"label\":\"=a\",\"p\":0.500000}\n"
    );
}
