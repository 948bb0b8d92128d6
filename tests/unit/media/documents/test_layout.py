"""A PDF's text is in reading order, with its marks apart and its tables in columns."""

import random

import pytest

from tests.support.pdfs import HELVETICA, any_script_pdf, pdf, placed, with_font

HEADER = [(72, 700, "Date"), (140, 700, "Detail"), (300, 700, "Paid out"), (400, 700, "Paid in")]
HEAD = "| Date | Detail | Paid out | Paid in |\n| --- | --- | --- | --- |\n"
RENT = [(72, 685, "1 May"), (140, 685, "Rent"), (-392, 685, "900")]
SALARY = [(72, 670, "2 May"), (140, 670, "Salary"), (-492, 670, "1,200.50")]
ROWS = "| 1 May | Rent | 900 |  |\n| 2 May | Salary |  | 1,200.50 |"


def column(x, name, top=680, lines=6):
    return [(x, top - 12 * at, f"the {name} column has line {at} here") for at in range(lines)]


def lines_of(*texts):
    return "\n".join(words for _, _, words in texts)


@pytest.mark.parametrize(
    ("commands", "text"),
    [
        (b"(83,190,556) Tj /F 6 Tf 4 Ts (2) Tj", "83,190,556^{2}"),
        (b"(10) Tj 4 Ts (6) Tj 0 Ts ( cells) Tj", "10^{6} cells"),
        (b"(10) Tj /F 6 Tf 4 Ts (-) Tj (12) Tj", "10^{-12}"),
        (b"(H) Tj /F 6 Tf -2 Ts (2) Tj /F 10 Tf 0 Ts (O) Tj", "H_{2}O"),
        (b"/F 6 Tf 4 Ts (1) Tj /F 10 Tf 0 Ts (2020 census) Tj", "^{1}2020 census"),
        (b"(1) Tj /F 6 Tf 4 Ts (st) Tj /F 10 Tf 0 Ts ( May) Tj", "1st May"),
        (b"(Shown) Tj 3 Tr ( and invisible) Tj", "Shown"),
        (b"(S) Tj /F 8 Tf (MALL) Tj", "SMALL"),
        (b"(Fee 500 600) Tj ET 38 103 m 55 103 l S 20 98 m 80 98 l S BT", "Fee ~~500~~ 600"),
    ],
)
async def test_a_mark_stays_apart(reader, commands, text):
    file = with_font(b"BT /F 10 Tf 18 100 Td %s ET" % commands, HELVETICA)
    assert await reader.text(file) == text


async def test_a_mark_that_is_drawn_last_is_read_in_its_place(reader):
    page = placed((72, 700, "Total 556"), (72, 680, "Next line"), (114, 704, "2", 6))
    assert await reader.text(pdf(page)) == "Total 556^{2}\nNext line"


@pytest.mark.parametrize("order", ["rows", "columns", "shuffled"])
async def test_an_empty_cell_keeps_its_place_however_the_table_is_drawn(reader, order):
    cells = HEADER + RENT + SALARY
    if order == "columns":
        cells.sort(key=lambda cell: abs(cell[0]))
    elif order == "shuffled":
        random.Random(0).shuffle(cells)
    page = placed((72, 730, "Statement"), *cells, (72, 650, "Thank you."))
    assert await reader.text(pdf(page)) == f"Statement\n{HEAD}{ROWS}\nThank you."


async def test_a_currency_sign_stays_with_its_figure(reader):
    """The sign is as wide as a digit, so it starts where the lone digit under it does."""
    salary, interest = (-492, 670, "1,200.50 €"), [(72, 655, "3 May"), (-492, 655, "4")]
    text = await reader.text(pdf(placed(*HEADER, *RENT, *SALARY[:2], salary, *interest)))
    assert text.splitlines()[-2:] == ["| 2 May | Salary |  | 1,200.50 € |", "| 3 May |  |  | 4 |"]


@pytest.mark.parametrize(("x", "row"), [(72, "| 900 |  |"), (200, "|  | 900 |")])
async def test_a_figure_that_is_alone_in_its_row_keeps_its_column(reader, x, row):
    page = placed((72, 700, "Paid out"), (200, 700, "Paid in"), (x, 660, "900"))
    assert (await reader.text(pdf(page))).splitlines()[2:] == [row]


async def test_a_row_that_one_command_draws_has_cells(reader):
    commands = b"BT /F 5 Tf 9 99 Td [(Out) -9000 (In)] TJ 0 -9 Td [-10600 (900)] TJ ET"
    expected = "| Out | In |\n| --- | --- |\n|  | 900 |"
    assert await reader.text(with_font(commands, HELVETICA)) == expected


async def test_a_table_that_is_aligned_with_spaces_has_cells(reader):
    def draw(canvas):
        canvas.setFont("Courier", 10)
        canvas.drawString(72, 700, "Item     Paid out   Paid in")
        canvas.drawString(72, 688, "Tax back                900")

    assert (await reader.text(pdf(draw))).endswith("| Tax back |  | 900 |")


async def test_a_table_keeps_its_columns_on_the_next_page(reader):
    first, second = (await reader.read(pdf(placed(*HEADER, *RENT, *SALARY), placed(*SALARY)))).pages
    assert (first.text, second.text) == (HEAD + ROWS, ROWS.splitlines()[1])


async def test_a_cell_may_wrap_span_columns_or_touch_the_next(reader):
    wrapped = [(72, 685, "1 May"), (140, 685, "Rent for"), (140, 673, "the flat"), (-392, 685, "9")]
    spanning = [(72, 655, "Brought forward from April"), (-492, 655, "5")]
    touching = [(72, 640, "3 May"), (-397, 640, "7"), (400, 640, "none")]
    assert await reader.text(pdf(placed(*HEADER, *wrapped, *spanning, *touching))) == (
        f"{HEAD}| 1 May | Rent for the flat | 9 |  |\n"
        "| Brought forward from April |  |  | 5 |\n| 3 May |  | 7 | none |"
    )


async def test_a_cell_that_wraps_upwards_stays_in_its_row(reader):
    tall = [(72, 658, "2 May"), (140, 670, "Salary for"), (140, 658, "April"), (-492, 658, "7")]
    text = await reader.text(pdf(placed(*HEADER, *RENT, *tall)))
    assert text.endswith("| 900 |  |\n| 2 May | Salary for April |  | 7 |")


@pytest.mark.parametrize("degrees", [90, 180, 270])
async def test_a_table_on_its_side_is_read_upright(reader, degrees):
    def draw(canvas):
        canvas.translate(400, 400)
        canvas.rotate(degrees)
        canvas.translate(-400, -400)
        placed(*HEADER, *RENT, *SALARY)(canvas)

    assert await reader.text(pdf(draw, size=(800, 800))) == HEAD + ROWS


async def test_a_list_is_not_a_table(reader):
    page = placed((72, 700, "1."), (90, 700, "Sign"), (72, 688, "2."), (90, 688, "Send"))
    assert await reader.text(pdf(page)) == "1. Sign\n2. Send"


async def test_a_nested_list_is_not_a_table(reader):
    inner = [(108, 688, "a)"), (126, 688, "Twice")]
    page = placed((72, 700, "1."), (90, 700, "Sign"), *inner, (72, 676, "2."), (90, 676, "Send"))
    assert await reader.text(pdf(page)) == "1. Sign\na) Twice\n2. Send"


async def test_a_short_heading_over_two_columns_does_not_join_them(reader):
    header = [(60, 700, "Drug"), (135, 700, "Dose"), (113, 686, "Adults"), (152, 686, "Children")]
    rows = [(60, 672, "Aspirin"), (110, 672, "500 mg"), (60, 658, "Codeine"), (152, 658, "5 mg/kg")]
    lines = (await reader.text(pdf(placed(*header, *rows)))).splitlines()
    assert lines[-2:] == ["| Aspirin | 500 mg |  |", "| Codeine |  | 5 mg/kg |"]


@pytest.mark.parametrize("order", ["in turn", "right first", "line by line", "out of step"])
async def test_columns_are_read_one_after_the_other(reader, order):
    left, right = column(72, "left"), column(320, "right", 675 if order == "out of step" else 680)
    drawn = {"in turn": left + right, "right first": right + left}.get(order)
    drawn = drawn or [line for pair in zip(left, right, strict=True) for line in pair]
    title = (200, 720, "A title that lies over both of the columns")
    footer = (72, 50, "Page 1")
    page = placed(footer, title, *drawn)
    assert await reader.text(pdf(page)) == lines_of(title, *left, *right, footer)


async def test_three_columns_and_a_table_inside_one(reader):
    table = [(230, 600, "Year"), (300, 600, "Sales"), (230, 588, "2020"), (300, 588, "5")]
    first, second, third = column(40, "first", lines=9), column(230, "second"), column(420, "third")
    assert await reader.text(pdf(placed(*first, *second, *table, *third))) == "\n".join(
        [
            lines_of(*first, *second),
            "| Year | Sales |\n| --- | --- |\n| 2020 | 5 |",
            lines_of(*third),
        ]
    )


async def test_a_watermark_does_not_break_into_the_text(reader):
    def draw(canvas):
        placed(*column(72, "only"))(canvas)
        canvas.translate(90, 620)
        canvas.rotate(45)
        placed((0, 0, "DRAFT", 40))(canvas)

    assert await reader.text(pdf(draw)) == lines_of(*column(72, "only")) + "\nDRAFT"


@pytest.mark.parametrize(
    ("seen", "text"),
    [
        ([*"שלום עולם"[::-1]], "שלום עולם"),
        ([*".םילקש 1,250 ריחמה"], "המחיר 1,250 שקלים."),
        ([*"םויה Windows 11 רובע"], "עבור Windows 11 היום"),
        ([*"ריחמ (סמ ללוכ) הז"], "זה (כולל מס) מחיר"),
        ([*"ריחמ )סמ ללוכ( הז"], "זה (כולל מס) מחיר"),
        ([*"He said םלוע םולש to me."], "He said שלום עולם to me."),
        ([*".2024 ماع ر", "لا", *"ود ٣٥٠"], "٣٥٠ دولار عام 2024."),
        (["\ufee1", "\ufefc", "\ufeb3"], "سلام"),
    ],
    ids=["words", "number", "latin", "brackets", "typed brackets", "quote", "ligature", "shapes"],
)
async def test_right_to_left_text_is_in_reading_order(reader, seen, text):
    assert await reader.text(any_script_pdf((10, 100, seen))) == text


async def test_right_to_left_columns_and_cells_start_at_the_right(reader):
    right, left = ([f"זו {side} שורה של טקסט {at}" for at in "אבג"] for side in ("ימין", "שמאל"))
    lines = [
        (x, 180 - 6 * at, side[at][::-1])
        for at in range(3)
        for x, side in [(9, left), (110, right)]
    ]
    assert (await reader.text(any_script_pdf(*lines))).splitlines() == right + left
    cells = [(9, 99, "ריחמ"), (99, 99, "טירפ"), (9, 90, "12"), (99, 90, "הפק")]
    assert (
        await reader.text(any_script_pdf(*cells)) == "| פריט | מחיר |\n| --- | --- |\n| קפה | 12 |"
    )


async def test_vertical_japanese_is_read_down_and_from_the_right(reader):
    lines = ["吾輩は猫である名前はまだ無い", "どこで生れたか見当がつかぬ"]
    letters = [
        (150 - 9 * across, 180 - 5 * down, letter)
        for across, line in enumerate(lines)
        for down, letter in enumerate(line)
    ]
    assert (await reader.text(any_script_pdf(*letters))).splitlines() == lines
