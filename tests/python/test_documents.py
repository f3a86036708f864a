"""Workbooks, PDFs and Word's documents, through `read`, `classify` and `extract`."""

import csv
import datetime
import io
import json
import os
import random
import shutil
import subprocess
import zlib

import openpyxl
import papers
import pytest
import xlwt
from harness import BINARY, ROOT, Server
from papers import docx, lines, paragraph, pdf, run

SAMPLES = ROOT / "demo/samples"
SHARED = ROOT.parent / "shared/documents"
LABELS = ["--demo", "--labels=travel,meals,rent"]
FIELDS = ["--demo", "--fields=vendor,date:date,total:number"]
LEDGER = [
    ["Date", "Memo", "Code", "Amount"],
    [datetime.date(2026, 11, 2), "Office rent", "007", -1800],
    [datetime.date(2026, 11, 3), "=Team lunch", "008", -42.5],
    [datetime.date(2026, 11, 5), "Train ticket\nto London", "009", -86.2],
]


@pytest.fixture
def do(tmp_path):
    """Runs a command in `tmp_path`, after writing the given files there."""

    def command(*words, status=0, files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        env = {"MILLRACE_HOME": str(tmp_path / "home"), "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [BINARY, *words], check=False, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    return command


def shown(do, content, *flags):
    return do("read", "file", *flags, files={"file": content}).stdout.split("\n", 1)[1].strip()


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def cells(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


def saved(workbook):
    workbook.save(out := io.BytesIO())
    return out.getvalue()


def xlsx(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in sheet["B"]:
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    return saved(workbook)


def xls(rows):
    workbook = xlwt.Workbook()
    sheet, day = workbook.add_sheet("Ledger"), xlwt.easyxf(num_format_str="DD.MM.YY")
    for row, values in enumerate(rows):
        for column, value in enumerate(values):
            sheet.write(row, column, value, *[day] * isinstance(value, datetime.date))
    return saved(workbook)


def test_the_month_end_gives_the_right_values_with_their_types(do, tmp_path):
    do("classify", SAMPLES / "bank.xlsx", "--sheet=November", *LABELS, "--output=labelled.xlsx")
    header, *rows = cells(tmp_path / "labelled.xlsx")
    assert header[:4] == ["Date", "Memo", "Amount", "label"]
    assert rows[1][:3] == [datetime.datetime(2026, 11, 3), "Team lunch, Leeds", -42.5]
    assert [row[3] for row in rows] == ["rent", "meals", "travel", "travel", "meals", "rent"]

    do("extract", SAMPLES / "invoices", *FIELDS, "--output=invoices.xlsx")
    header, *rows = cells(tmp_path / "invoices.xlsx")
    assert header[:4] == ["file", "vendor", "date", "total"]
    assert [row[1:4] for row in rows] == [
        ["Arden Group", datetime.datetime(2026, 11, 17), 1250.5],
        ["Marlow Supplies", datetime.datetime(2026, 11, 12), 18.99],
        ["Norvel Ltd", datetime.datetime(2026, 11, 9), 310],
    ]
    assert all(0 < min(row[4:7]) <= 1 and row[7:] == [True, True, True, None] for row in rows)

    question = "--instructions=How much notice ends it?"
    do(
        "extract",
        SAMPLES / "contracts",
        "--demo",
        "--fields=notice",
        question,
        "--output=notice.csv",
    )
    assert [row["error"] for row in table(tmp_path / "notice.csv")] == ["", ""]


def test_a_ledger_gives_the_same_labels_in_every_format_whatever_its_name(do, tmp_path):
    csv.writer(text := io.StringIO()).writerows(LEDGER)
    titled = [["Bank statement"], [], *LEDGER]
    files = {"a.csv": text.getvalue().encode(), "b.xlsx": xlsx(Ledger=titled)}
    files |= {"c.ods": papers.ods(LEDGER), "d.csv": xls(titled)}
    for name in files:
        do("classify", name, *LABELS, f"--output={name}.csv", files=files)
    first, *others = (table(tmp_path / f"{name}.csv") for name in files)
    assert [row["Date"] for row in first] == ["2026-11-02", "2026-11-03", "2026-11-05"]
    assert others == [first] * 3


def test_a_workbook_of_results_keeps_types_marks_doubts_and_holds_no_formula(do, tmp_path):
    files = {"in.xlsx": xlsx(Ledger=[*LEDGER, [None, None, "010", 0.1 + 0.2]])}
    words = ["classify", "in.xlsx", *LABELS, "--column=memo", "--review-below=0.01"]
    do(*words, "--output=out.xlsx", files=files)
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.data_type for cell in sheet[3][:6]] == ["d", "s", "s", "n", "s", "n"]
    assert (sheet["B3"].value, sheet["C3"].value, sheet["D5"].value) == ("=Team lunch", "008", 0.3)
    assert sheet.freeze_panes == "A2"
    assert sheet.column_dimensions["B"].width > sheet.column_dimensions["A"].width >= 10
    assert [cell.fill.fill_type for cell in sheet["A"]] == [None] * 4 + ["solid"]
    do(*words, "--output=again.xlsx")
    assert (tmp_path / "again.xlsx").read_bytes() == (tmp_path / "out.xlsx").read_bytes()


def test_sheets_are_named_and_a_formula_without_a_value_is_not_passed_over(do):
    two = {"in.xlsx": xlsx(May=[["a", "b", "=1+1"]], June=[["c"]])}
    assert (
        '"May", "June".\nName one with --sheet' in do("read", "in.xlsx", status=1, files=two).stderr
    )
    assert 'no sheet "July"' in do("read", "in.xlsx", "--sheet=July", status=1).stderr
    done = do("read", "in.xlsx", "--sheet=may")
    assert "a | b | =1+1\n" in done.stdout and "1 formulas with no saved value" in done.stderr


def test_an_output_is_refused_if_its_name_asks_for_another_format(do):
    files = {"a.txt": b"Taxi"}
    for words in (
        ["classify", *LABELS, "-o=a.ods"],
        ["extract", *FIELDS, "-o=a.pdf"],
        ["batch", "-o=a.csv"],
    ):
        assert "End its name in" in do(*words, "a.txt", status=1, files=files).stderr


def test_a_word_document_reads_as_accepted_with_its_numbers_tables_and_margins(do):
    def clause(text, level):
        return paragraph(text, f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>')

    def row(*texts, properties=""):
        each = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in texts)
        return f"<w:tr><w:trPr>{properties}</w:trPr>{each}</w:tr>"

    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for level, (form, text) in enumerate([("decimal", "%1."), ("lowerLetter", "%1(%2)")])
    )
    body = (
        f"{clause('Term', 0)}{clause('One year', 1)}{clause('Notice', 0)}{clause('In writing', 1)}"
        f"<w:p>{run('It is ')}<w:del>{run('30')}</w:del><w:ins>{run('60')}</w:ins>{run(' days')}"
        '<w:r><w:footnoteReference w:id="7"/></w:r></w:p>'
        f"<w:tbl>{row('Fee', '', '10')}{row('Old', '', '5', properties='<w:del/>')}</w:tbl>"
        '<w:sectPr><w:headerReference r:id="header"/><w:footerReference r:id="footer"/></w:sectPr>'
    )
    content = docx(
        body,
        header=paragraph("Norvel Ltd"),
        footer=paragraph("Confidential"),
        footnotes=f'<w:footnote w:id="7">{paragraph("Calendar days.")}</w:footnote>',
        numbering=f'<w:abstractNum w:abstractNumId="3">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="3"/></w:num>',
    )
    assert shown(do, content) == (
        "Norvel Ltd\n\n1. Term\n1(a) One year\n2. Notice\n2(a) In writing\nIt is 60 days[^1]\n"
        "Fee |  | 10\n\n[^1]: Calendar days.\n\nConfidential"
    )


def test_only_the_pages_without_usable_text_become_pictures(do):
    stamped = lines("Paid") + b" " + papers.SCAN
    text = shown(do, pdf(lines("Total 12.50", "Thank you"), b"", papers.SCAN, stamped))
    picture = "[picture] file, page {}: 1000x500, 648 tokens"
    assert text.splitlines() == ["Total 12.50", "Thank you", picture.format(3), picture.format(4)]
    assert shown(do, pdf(lines("Total")), "--pages-as-pictures") == picture.format(1)
    field = "/Rotate 90 /Annots [<< /Subtype /Widget /T (IBAN) /V (DE02 1203) >>]"
    assert (
        shown(do, pdf(lines("Pay to", "this account"), entries=field))
        == "Pay to\nthis account\nIBAN: DE02 1203"
    )


def test_a_scan_reaches_a_model_that_sees_in_every_command(do, tmp_path):
    do("synth", "--vision", f"--config={ROOT}/tests/data/vision/seeing.config.json", "seeing")
    model = ["--model-root=seeing", "--picture-tokens=8"]
    files = {
        "in/scan.pdf": pdf(papers.SCAN),
        "in/other.pdf": pdf(papers.SCAN.replace(b"\x10", b"\x90")),
    }
    do("classify", "in", "--labels=ab,ac,ad,ae", *model, "--output=out.csv", files=files)
    other, scan = table(tmp_path / "out.csv")
    assert scan["error"] == "" and scan["margin"] != other["margin"]
    assert "scan.pdf, page 1" in do("run", *model, "--file=in/scan.pdf", "--max-new=1").stderr
    do("classify", "in", *LABELS, "--output=blind.csv", status=3)
    assert "is a picture, but" in table(tmp_path / "blind.csv")[0]["error"]


def test_a_document_gets_the_label_that_its_text_gets_as_a_row_and_is_processed_once(do, tmp_path):
    text = "Train ticket to London and back again, first class, for the whole team"
    files = {"list.txt": text.encode(), "a.pdf": pdf(lines(text))}
    labels = ["--demo", "--labels=travel,travel abroad,meals and drinks"]
    logs = [
        do("classify", name, *labels, f"--output={name}.csv", files=files).stderr for name in files
    ]
    (row,), (document,) = (table(tmp_path / f"{name}.csv") for name in files)
    assert document == {"file": "a.pdf", "error": ""} | {
        k: v for k, v in row.items() if k != "text"
    }
    as_row, as_document = (int(log.split(" rows, ")[0].split()[-1]) for log in logs)
    assert as_document < 1.5 * as_row


def swelling():
    """A page whose contents unpack to 2 GB."""
    packer = zlib.compressobj()
    start, more = (packer.compress(b" " * 10**7) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    packed = start + more * 200
    contents = b"<< /Length %d /Filter /FlateDecode >>\nstream\n%s\nendstream" % (
        len(packed),
        packed,
    )
    page = "<< /Type /Page /MediaBox [0 0 9 9] /Contents 4 0 R >>"
    return papers.pdf_of(["<< /Type /Pages /Kids [3 0 R] /Count 1 >>", page, contents])


def nested_forms(depth):
    """A page that draws 10^depth empty forms."""

    def uses(number):
        return f"/Resources << /XObject << /X {number} 0 R >> >>"

    form = "/Subtype /Form /BBox [0 0 9 9]"
    forms = [papers.stream(b"/X Do " * 10, f"{form} {uses(at + 5)}") for at in range(depth)]
    page = f"<< /Type /Page /MediaBox [0 0 9 9] /Contents 4 0 R {uses(5)} >>"
    return papers.pdf_of(
        ["<< /Type /Pages /Kids [3 0 R] /Count 1 >>", page, *forms, papers.stream(b"", form)]
    )


def test_a_bad_file_fails_alone_with_its_name_and_cause(do, tmp_path):
    whole = pdf(lines("Invoice INV-7 from Acme Ltd, dated 2026-03-04, total 120.50"))
    bad = {
        "cut.pdf": (whole[:-40], "cut short"),
        "blank.pdf": (pdf(b""), "is empty"),
        "no-contents.pdf": (whole.replace(b"/Contents 4", b"/Contents 9"), "damaged"),
        "many-pages.pdf": (pdf(*[b""] * 10_001), "more than 10000 pages"),
        "swelling.pdf": (swelling(), "of memory to read"),
        "slow.pdf": (nested_forms(12), "s to read"),
        "bomb.docx": (docx(" " * 101_000_000), "unpacks to more than"),
        "deep.docx": (docx("<w:ins>" * 300 + "</w:ins>" * 300), "nested"),
        "cut.xlsx": (xlsx(Ledger=LEDGER)[:900], "cut short"),
        "photos.zip": (papers.archive({"a.txt": "a"}), "is an archive"),
        "noise.bin": (bytes(range(1, 32)) * 9, "is not text"),
        "letter.rtf": (b"{\\rtf1 Dear}", "Rich Text"),
        "nothing.txt": (b" \n", "is empty"),
    }
    files = {f"in/{name}": content for name, (content, _) in bad.items()}
    files |= {"in/whole.pdf": whole, "in/~$lock.docx": b"x", "in/.DS_Store": b"x"}
    do("extract", "in", *FIELDS, "--review-below=0", "--output=out.csv", status=3, files=files)
    *failed, good = table(tmp_path / "out.csv")
    assert (good["vendor"], good["total"], good["review"], good["error"]) == (
        "Acme Ltd",
        "120.50",
        "",
        "",
    )
    for row, name in zip(failed, sorted(bad), strict=True):
        assert row["error"].startswith(f"in/{name} ") and bad[name][1] in row["error"], row
        assert (row["vendor"], row["review"]) == ("", "yes")


def test_an_altered_file_is_read_or_refused_by_its_name(do):
    dice, files = random.Random(1), {}
    for sample in ["bank.xlsx", "invoices/norvel.pdf", "invoices/marlow.docx"]:
        for _ in range(20):
            content = bytearray((SAMPLES / sample).read_bytes())
            content[dice.randrange(8, len(content))] ^= 1 << dice.randrange(8)
            files[f"in/{len(files)}"] = content
    done = do("read", "in", "--sheet=October", status=3, files=files)
    assert all(
        (f"==> {name}:" in done.stdout) != (f"[read] {name} " in done.stderr) for name in files
    )


def test_added_papers_cost_only_themselves_even_in_the_folder_of_the_output(do, tmp_path):
    shutil.copytree(SAMPLES / "invoices", tmp_path / "in")
    words = ["extract", "in", *FIELDS, "--output=in/out.csv"]
    do(*words)
    assert "already complete" in do(*words).stderr
    do(
        *words,
        "--until=2020-01-01 00:00",
        status=4,
        files={"in/a.txt": b"Bill 7 from Zed, on 2026-01-02 for 5"},
    )
    os.rename(tmp_path / "in/norvel.pdf", tmp_path / "in/renamed.pdf")
    assert "3 items need no work" in do(*words).stderr
    assert [row["total"] for row in table(tmp_path / "in/out.csv")] == [
        "5",
        "1250.50",
        "18.99",
        "310.00",
    ]
    assert "would be lost" in do(*words[:-1], "--output=in/arden.txt", status=1).stderr


def test_a_server_and_shards_give_the_same_rows(do, tmp_path):
    words = ["extract", SAMPLES / "invoices", *FIELDS]
    do(*words, "--output=alone.jsonl")
    server = Server(tmp_path, model="--demo")
    try:
        for part in "12":
            assert (
                "[server] using" in do(*words, f"--shard={part}/2", f"--output={part}.jsonl").stderr
            )
    finally:
        server.stop()
    joined = "".join((tmp_path / f"{part}.jsonl").read_text() for part in "12")
    assert joined == (tmp_path / "alone.jsonl").read_text()


def test_a_schema_gives_lists_and_a_value_that_is_not_in_the_text_is_marked(do, tmp_path):
    parts = {"type": "array", "items": {"const": "Gearbox"}, "minItems": 1, "maxItems": 1}
    properties = {"total": {"type": "number"}, "lines": parts, "due": {"type": "null"}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    words = [
        "extract",
        SAMPLES / "invoices/arden.txt",
        "--demo",
        "--schema=s.json",
        "--review-below=0",
    ]
    do(*words, "--output=out.jsonl", files={"s.json": json.dumps(schema).encode()})
    row = json.loads((tmp_path / "out.jsonl").read_text())
    keys = ["lines", "due", "found_lines", "found_due", "review", "error"]
    assert [row[key] for key in keys] == [["Gearbox"], None, False, None, True, None]
    assert ".jsonl" in do(*words, "--output=out.xlsx", status=1).stderr
    schema["properties"] = dict(reversed(properties.items()))
    again = do(*words, "--output=out.jsonl", files={"s.json": json.dumps(schema).encode()})
    assert "already complete" not in again.stderr


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
def test_public_files_are_read_as_their_authors_meant(do):
    def read(name, *flags):
        return shown(do, (SHARED / name).read_bytes(), *flags)

    invoice = read("AzureInterior.pdf")
    assert "INV/2023/03/0008" in invoice
    assert any("Office Chair" in line and "70.00" in line for line in invoice.splitlines())
    columns = read("multicolumn.pdf")
    assert "filled" in columns and max(map(len, columns.split("Table")[0].splitlines())) < 70
    assert read("grayscale-image.pdf").startswith("[picture] file, page 1")
    for name in ["date.xlsx", "date_1904.xlsx", "date.ods"]:
        assert read(name).startswith("2021-01-01 | 15\n")
    assert "\n\nColumns | Column A" in read("header-row.xlsx")
    assert read("tables.docx").splitlines()[1:3] == [
        "Top left | Top right",
        "Bottom left | Bottom right",
    ]
    assert read("footnotes.docx").startswith("Ouch[^1].[^2]\n\n[^1]: ")
    for name in ["libreoffice-writer-password.pdf", "pass_protected.xlsx"]:
        assert "needs a password" in do("read", SHARED / name, status=1).stderr
