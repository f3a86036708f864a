"""Jobs on the page."""

import csv
import io

import openpyxl
from browsing import PACED, inspect, press
from harness import ROOT, millrace, wait_until
from playwright.sync_api import expect

SAMPLES = ROOT / "demo/samples"
LABELS = "travel, meals, rent"


def begin(page, server, files):
    page.goto(f"{server.url}/#jobs")
    page.locator("#job-files").set_input_files(files)
    expect(page.locator("#order")).to_be_visible()


def forecast(page):
    press(page, "See the forecast")
    expect(page.locator(".forecast")).to_contain_text("in about")


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.path().read_bytes()


def rows_of(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def test_a_sheet_is_labelled_and_its_corrections_outlast_a_restart(serve, page, tmp_path):
    server = serve()
    begin(page, server, SAMPLES / "bank.xlsx")
    page.get_by_label("Sheet").select_option("November")
    page.get_by_label("Labels, with commas").fill("travel")
    press(page, "See the forecast")
    expect(page.locator(".complaint")).to_have_text(
        "The list has 1 labels. Give from 2 to 1000, such as yes,no."
    )
    page.get_by_label("Labels, with commas").fill(LABELS)
    page.reload()
    forecast(page)
    inspect(page, "order")
    press(page, "Start tonight")
    expect(page.locator("#standing")).to_contain_text("Starts at")
    server.stop()
    server = serve(port=server.port)
    page.reload()
    press(page, "Start now")
    expect(page.locator("#standing")).to_contain_text("Finished")

    flags = ["--model-root=demo", "--sheet=November", f"--labels={LABELS}", "--review-below=0.5"]
    millrace("classify", SAMPLES / "bank.xlsx", *flags, "--output=own.csv", cwd=tmp_path)
    own = rows_of((tmp_path / "own.csv").read_bytes())
    assert [row[:-1] for row in rows_of(downloaded(page, "Download as CSV"))] == own
    label = own[0].index("label")
    other = "rent" if own[1][label] != "rent" else "meals"
    expect(page.locator(".source")).to_contain_text(own[1][1])
    page.locator("#row select").select_option(other)
    page.get_by_role("button", name="Save and go on").dblclick(delay=100)
    expect(page.locator("#row h3")).to_have_text("Row 2")
    press(page, "Save and go on")
    expect(page.locator(".checked")).to_have_text(["Corrected", "Confirmed"])

    server.kill()
    serve(port=server.port)
    page.reload()
    expect(page.locator(".checked")).to_have_count(2)
    sheet = openpyxl.load_workbook(io.BytesIO(downloaded(page, "Download for Excel"))).active
    rows = list(sheet.values)
    assert [(row[label], row[-1]) for row in rows[1:4]] == [
        (other, "corrected"),
        (own[2][label], "confirmed"),
        (own[3][label], None),
    ]
    page.get_by_role("link", name="All jobs").click()
    expect(page.locator(".list")).to_contain_text("Finished")
    inspect(page, "jobs")
    page.get_by_role("link", name="bank.xlsx").click()
    press(page, "Delete")
    press(page, "Delete it")
    expect(page.locator(".drop")).to_be_visible()
    assert list(tmp_path.glob("home/jobs/*/*")) == []


def test_dropped_papers_are_reviewed_beside_their_text(serve, page, tmp_path):
    server = serve()
    files = {path.name: list(path.read_bytes()) for path in (SAMPLES / "invoices").iterdir()}
    files |= {"<b>cut.pdf": list(b"%PDF-1.4 cut"), ".DS_Store": [0]}
    page.goto(f"{server.url}/#jobs")
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const name in files) transfer.items.add(new File([new Uint8Array(files[name])], name));
            return transfer;
        }""",
        files,
    )
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})
    press(page, "Add a field")
    page.keyboard.type("notes")
    press(page, "Remove field 4")
    forecast(page)
    expect(page.locator(".forecast")).to_contain_text("At least 1 cannot be read")
    inspect(page, "fields")
    press(page, "Start now")
    expect(page.locator("#standing")).to_have_text("Finished: 4 rows, of which 1 failed.")
    expect(page.locator("#row .problem")).to_contain_text("<b>cut.pdf is damaged")
    page.get_by_label("vendor").fill("=1+1")
    page.get_by_label("total").fill("12,5")
    press(page, "Save and go on")
    expect(page.locator(".complaint")).to_contain_text('"total" is not a number')
    page.get_by_label("total").fill("12.5")
    press(page, "Save and go on")
    expect(page.locator(".checked")).to_have_text("Corrected")
    page.get_by_label("All (4)").check()
    press(page, "Open row 4")
    expect(page.locator(".source")).to_contain_text("Norvel")
    expect(page.get_by_label("vendor")).to_have_value("Norvel Ltd")
    inspect(page, "review")
    rows = rows_of(downloaded(page, "Download as CSV"))
    assert [rows[1][:4], rows[4][0]] == [["<b>cut.pdf", "'=1+1", "", "12.5"], "norvel.pdf"]
    assert "cut.pdf" not in server.log() and str(tmp_path) not in str(rows)


def test_a_slow_job_is_paused_resumed_after_a_kill_and_cancelled(serve, page, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"Taxi to Leeds, {n}.20\n" for n in range(400)))
    flags = [*PACED, "--pass-rows=200"]
    server = serve(*flags)
    begin(page, server, tmp_path / "lines.txt")
    page.get_by_label("Labels, with commas").fill(LABELS)
    forecast(page)
    press(page, "Start now")
    expect(page.locator("#standing")).to_contain_text("left")

    def job():
        return server.call("/app/jobs")[1]["jobs"][0]

    wait_until(lambda: job()["done"])
    press(page, "Pause")
    expect(page.locator("#row")).to_be_visible()
    paused = job()
    assert paused["state"] == "paused" and 0 < paused["done"] == paused["reviewable"] < 400
    press(page, "Resume")
    expect(page.locator("#standing")).to_contain_text("Running")
    inspect(page, "running")
    server.kill()
    server = serve(*flags, port=server.port)
    wait_until(lambda: job()["done"] > paused["done"])
    done = job()["done"]
    server.stop()
    server = serve("--spine=bf16", port=server.port)
    expect(page.locator("#jobs")).to_contain_text("another --spine")
    assert job()["reviewable"] >= done and "--restart" not in job()["error"]
    press(page, "Cancel")
    press(page, "Cancel it")
    expect(page.locator("#standing")).to_contain_text("Cancelled:")
    wait_until(lambda: not job()["active"])
    labels = [row[1] for row in rows_of(downloaded(page, "Download as CSV"))[1:]]
    assert (labels.count("travel"), len(labels)) == (job()["done"], 400)


def test_fifty_thousand_rows_come_a_page_at_a_time(serve, page, tmp_path):
    texts = ["Taxi to Leeds", "Team lunch", "Office rent"]
    lines = "".join(f"{n};{texts[n % 3]}\n" for n in range(1, 50_001))
    (tmp_path / "Year 2026.CSV").write_text(f"Number;Text\n{lines}", encoding="utf-16")
    begin(page, serve(), tmp_path / "Year 2026.CSV")
    page.get_by_label("Number").uncheck()
    page.get_by_label("Labels, with commas").fill(LABELS)
    forecast(page)
    press(page, "Start now")
    expect(page.locator("#standing")).to_have_text("Finished: 50,000 rows.")
    expect(page.locator(".review tbody tr")).to_have_count(25)
    page.get_by_label("Go to").fill("49998")
    page.keyboard.press("Enter")
    expect(page.locator(".source")).to_contain_text("49998")
    expect(page.locator("#row select")).to_have_value("travel")
    press(page, "Previous")
    expect(page.locator(".review")).to_contain_text("49,951 to 49,975 of 50,000")
    assert (
        downloaded(page, "Download as CSV")
        .decode()
        .splitlines()[-1]
        .startswith("50000;Office rent;rent;")
    )
