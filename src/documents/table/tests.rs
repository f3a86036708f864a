use super::*;
use crate::documents::output::Cell;

fn open_with(name: &str, bytes: &[u8], names: &[&str], header: HeaderChoice) -> Result<Table> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), bytes).unwrap();
    let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
    Table::open(Input::open(&directory.path().join(name))?, Selection { names: &names, header })
}

fn open(name: &str, bytes: &[u8], names: &[&str]) -> Result<Table> {
    open_with(name, bytes, names, HeaderChoice::Find)
}

/// The header and the rows, a line each, with bars between the cells.
fn grid(text: &str, names: &[&str], header: HeaderChoice) -> Result<String> {
    let table = open_with("a.csv", text.as_bytes(), names, header)?;
    let rows = table.read().map(|row| row.unwrap().cells.unwrap().join("|"));
    Ok(Vec::from_iter([table.columns.join("|")].into_iter().chain(rows)).join("\n"))
}

fn found(text: &str) -> String {
    grid(text, &[], HeaderChoice::Find).unwrap_or_else(|error| error.to_string())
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
        ("a.csv", b"memo\nrent, May\nfuel, van\n", &[], "--header-line 1 or --header-line 2"),
        ("a.csv", b"id,memo\n1,a", &["note"], "one of: id, memo"),
        ("a.csv", b"memo,MEMO\n1,a", &["Memo"], "several columns"),
        ("a.csv", b"memo\ncaf\xc3\xa9\ncaf\xe9", &[], "is not UTF-8"),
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

const STATEMENT: &str = "Posted,Details,Value\n05/04/2026,Rent,-750.00\n05/06/2026,Taxi,-28.50\n";

#[test]
fn titles_and_summaries_above_the_table_are_left_out() {
    let preambles = [
        "Statement\n",
        "\"Statement, May\"\n\n",
        "Account:,12345\nPeriod:,May\n",
        "Account,Main,\n,,\n",
        "From,2026-05-01\nTo,2026-05-31\n\n",
        "Details,Sum\nOpening,1.00\nIn,0.00\nOut,2.00\nFees,0.00\nClosing,3.00\n",
        "Details,,Sum\nOpening,,\"2,400.00\"\nIn,,0.00\nOut,,1.00\nClosing,,1.00\n\n",
        "Account,Opening,Closing\n123,100.00,200.00\n",
        "Account,From,To,Balance,Owner\n123,2026-05-01,2026-05-31,200.00,Acme\n\n",
    ];
    for preamble in preambles {
        let text = format!("{preamble}{STATEMENT}");
        assert_eq!(found(&text), found(STATEMENT), "{preamble}");
        assert_eq!(grid(&text, &["details"], HeaderChoice::Find).unwrap(), found(STATEMENT));
    }
}

#[test]
fn no_row_is_lost_to_a_guess_about_the_header() {
    let tables = [
        "date,memo,\n2026-01-01,Taxi,paid\n2026-01-02,Rent,open",
        "memo,amount\nTaxi,n/a\nRent,1\nFuel,2\nLunch,3",
        "memo,amount\nRent,5\nTaxi,n/a\nFuel,1\nLunch,2\nTea,3",
        "id,memo\n1,a\nid,memo\n2,b\n3,c\n4,d",
        ",memo\n0,Taxi\n1,Rent",
        "memo,\nTaxi,5\nRent,6",
        "a,b,\nx,y,z\nu,v,w",
        "item,2025,2026\nRent,1200.00,1300.00",
        "account,2026-01-31,2026-02-28\nRent,1,2",
        "name,memo,note\nAl,Taxi,\nBo,Rent,",
        "date,memo,sum\n2026-01-01,Taxi,1\n2026-01-02,Rent,2\nSummary,Total,\nOut,3,",
    ];
    for text in tables {
        assert_eq!(found(text), text.replace(',', "|"));
    }
    assert_eq!(found("memo\nTaxi, Leeds\nRent"), "memo\nTaxi, Leeds\nRent");
}

#[test]
fn a_missing_or_doubtful_header_is_refused_with_the_flag_that_settles_it() {
    let line = |number| HeaderChoice::Line(std::num::NonZero::new(number).unwrap());
    let pending = "Day,Item,Sum\n05/08/2026,Tea,-2.00\n05/09/2026,Tea,-2.00\n\n";
    let cases = [
        (
            "1.7.26;Rent;-8,10\n2.7.26;Taxi;-1,90",
            "--no-header",
            HeaderChoice::None,
            "column 1|column 2|column 3\n1.7.26|Rent|-8,10\n2.7.26|Taxi|-1,90",
        ),
        (
            "Rent,2000\nTaxi,12",
            "--no-header",
            HeaderChoice::None,
            "column 1|column 2\nRent|2000\nTaxi|12",
        ),
        (
            "memo\nTaxi; Leeds\nOffice; rent",
            "--header-line 1",
            line(1),
            "memo\nTaxi; Leeds\nOffice; rent",
        ),
        ("memo\nTaxi, Leeds\nRent, 5", "--header-line 1", line(1), "memo\nTaxi, Leeds\nRent, 5"),
        ("\"May\n\nmemo,sum\nTaxi,1", "line 1 of", line(3), "memo|sum\nTaxi|1"),
        (
            &format!("{pending}{STATEMENT}05/07/2026,Tea,-1"),
            "--header-line 5",
            line(5),
            &format!("{}\n05/07/2026|Tea|-1", found(STATEMENT)),
        ),
    ];
    for (text, remedy, choice, expected) in cases {
        assert!(found(text).contains(remedy), "{}", found(text));
        assert_eq!(grid(text, &[], choice).unwrap(), expected);
    }
    let commas = found("date,memo,amount\n2026-01-01,Taxi,34,20\n2026-01-02,Rent,900,00");
    assert!(commas.contains("line 2 of") && commas.contains("has 4 cells"), "{commas}");
    assert!(
        grid(STATEMENT, &[], line(9)).unwrap_err().to_string().contains("nothing on that line")
    );
}

#[test]
fn a_quote_is_taken_as_meant_or_its_line_is_refused() {
    let read = [
        ("1, \"Rent, April\" ,7", "1|Rent, April|7"),
        ("1,\"Big\" taxi,7", "1|\"Big\" taxi|7"),
        ("1,24\" screen,7", "1|24\" screen|7"),
        ("1,\"a, b\nc, d\",7", "1|a, b\nc, d|7"),
        ("1,\"\",7,", "1||7"),
    ];
    for (row, cells) in read {
        assert_eq!(found(&format!("id,memo,sum\n{row}")), format!("id|memo|sum\n{cells}"));
    }
    let refused = [
        "1,\"Lunch,5",
        "\"1\",\"Screen 24\"\",\"-189\"\n\"2\",\"Taxi\",\"-21\"",
        "1,\"Big, red\" taxi,7",
        "1,\",7\n2,\",8",
        "1,\"Taxi,7\n2,Screen 24\",8",
        "1,Rent, April,\n2,Taxi,\n3,Tea,",
        "1,Rent,7,00,\n2,Taxi,\n3,Tea,",
    ];
    for rows in &refused[..5] {
        let refusal = found(&format!("id,memo,sum\n{rows}"));
        assert!(refusal.starts_with("line 2 of") && refusal.contains("quote"), "{refusal}");
    }
    for rows in &refused[5..] {
        assert!(found(&format!("id,memo,sum\n{rows}")).starts_with("line 2 of"), "{rows}");
    }
}

proptest::proptest! {
    #![proptest_config(crate::compute::testing::seeded(300))]

    #[test]
    fn what_a_csv_writer_wrote_is_read_back(
        memos in proptest::collection::vec("[a-c ,;|\"\n]{0,8}", 1..6),
        delimiter in proptest::sample::select(b",;\t|".to_vec()),
    ) {
        let mut rows = vec![["day".into(), "memo".into(), "sum".to_owned()]];
        rows.extend(memos.into_iter().map(|memo| ["2026-05-01".into(), memo, "-1,50".into()]));
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        for row in &rows {
            writer.write_record(row).unwrap();
        }
        let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
        let expected = Vec::from_iter(rows.iter().map(|row| row.join("|"))).join("\n");
        proptest::prop_assert_eq!(found(&text), expected);
    }
}

#[test]
fn json_lines_keep_their_strings_and_half_a_surrogate_pair_is_replaced() {
    let lines = "{\"memo\": \"Taxi \\ud83d\"}\n\"Rent\"";
    assert_eq!(texts("a.jsonl", lines, &[]), ["memo: Taxi \u{fffd}", "text: Rent"]);
}

#[test]
fn cells_come_back_as_typed_and_none_runs() {
    let written = |input: &str, text: &str, output: &str| {
        let table = open(input, text.as_bytes(), &[]).unwrap();
        let writer =
            table.writer(Path::new(output), vec!["label".into(), "p".into()], false).unwrap();
        let added = || vec![Cell::Text("=a".into()), Cell::Probability(0.5)];
        let mut out = Vec::new();
        writer.write(&mut out, table.read().map(|row| Ok(table.line(row?, added())))).unwrap();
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

#[test]
fn a_row_that_holds_a_columns_number_is_not_taken_for_the_header() {
    let table = "id,memo\n1,taxi\n2,lunch\n3,rent\n";
    assert_eq!(texts("a.csv", table, &["2"]), ["taxi", "lunch", "rent"]);
}
