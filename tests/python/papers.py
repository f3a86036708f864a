"""Writes small documents, with no more in them than their formats demand."""

import io
import zipfile
import zlib
from xml.sax.saxutils import escape

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = "http://schemas.openxmlformats.org/package/2006"
WORD = f'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:r="{OFFICE}"'
WORD_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"


def archive(parts):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as packed:
        for name, content in parts.items():
            packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def links(targets):
    """Each link's id is its role."""
    each = "".join(
        f'<Relationship Id="{role}" Type="{OFFICE}/{role}" Target="{target}"/>'
        for role, target in targets.items()
    )
    return f'<Relationships xmlns="{PACKAGE}/relationships">{each}</Relationships>'


def run(text):
    return f'<w:r><w:t xml:space="preserve">{escape(text)}</w:t></w:r>'


def paragraph(text, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{run(text)}</w:p>"


def docx(body, **others):
    types = (
        f'<Types xmlns="{PACKAGE}/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Override PartName="/word/document.xml" ContentType="{WORD_TYPE}"/></Types>'
    )
    parts = {
        "[Content_Types].xml": types,
        "_rels/.rels": links({"officeDocument": "word/document.xml"}),
        "word/document.xml": f"<w:document {WORD}><w:body>{body}</w:body></w:document>",
        "word/_rels/document.xml.rels": links({role: f"{role}.xml" for role in others}),
    }
    more = {
        f"word/{role}.xml": f"<w:{role} {WORD}>{xml}</w:{role}>" for role, xml in others.items()
    }
    return archive(parts | more)


def ods(rows):
    def cell(value):
        if isinstance(value, str):
            kind = 'office:value-type="string"'
        elif isinstance(value, int | float):
            kind = f'office:value-type="float" office:value="{value}"'
        else:
            kind = f'office:value-type="date" office:date-value="{value}"'
        return f"<table:table-cell {kind}><text:p>{escape(str(value))}</text:p></table:table-cell>"

    lines = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ["office", "table", "text"]
    )
    content = (
        f"<office:document-content {spaces}><office:body><office:spreadsheet>"
        f'<table:table table:name="Ledger">{lines}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    mimetype = "application/vnd.oasis.opendocument.spreadsheet"
    return archive({"mimetype": mimetype, "META-INF/manifest.xml": "<a/>", "content.xml": content})


def stream(content, entries=""):
    packed = zlib.compress(content, 1)
    head = f"<< /Length {len(packed)} /Filter /FlateDecode {entries} >>\nstream\n"
    return head.encode() + packed + b"\nendstream"


def pdf_of(objects):
    """The objects are numbered from 2, and the first is the tree of pages."""
    out, offsets = bytearray(b"%PDF-1.7\n"), []
    for number, body in enumerate(["<< /Type /Catalog /Pages 2 0 R >>", *objects], 1):
        offsets.append(len(out))
        out += b"%d 0 obj\n%s\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    size = len(offsets) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(out)}\n%%EOF\n"
    return bytes(out) + f"xref\n0 {size}\n0000000000 65535 f \n{table}{end}".encode()


def lines(*texts):
    return b"BT /F 12 Tf 14 TL 20 170 Td %s ET" % b" ".join(b"(%s) '" % it.encode() for it in texts)


SCAN = b"200 0 0 200 0 0 cm BI /W 2 /H 2 /BPC 8 /CS /G ID \x10\xff\xff\x10 EI"


def pdf(*contents, entries=""):
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(contents)))
    objects = [f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>"]
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    for content in contents:
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 400 200] /Resources {font} {entries}"
        objects += [f"<< {page} /Contents {len(objects) + 3} 0 R >>", stream(content)]
    return pdf_of(objects)
