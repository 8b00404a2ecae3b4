"""What a reader does on the page, and what they see."""

from urllib.parse import parse_qsl, urlencode, urlsplit


def settled(page):
    """Wait until the explorer shows all that the address asks for."""
    page.wait_for_function("() => shown.key === wantedKey() && !searching && shown.found?.complete !== false")


def visit(page, **parameters):
    page.evaluate("(hash) => { location.hash = hash }", urlencode(parameters))
    settled(page)


def find(page, text):
    page.fill("#find", text)
    page.wait_for_function("(text) => (view().find ?? '') === text", arg=text)
    settled(page)


def address(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def column(page, number):
    """Return the list's steps (1), scores (2) or lengths (3)."""
    cells = page.locator(f".hit > :nth-child({number})")
    return cells.evaluate_all("(cells) => cells.map((cell) => cell.firstChild.textContent)")


def chart(page, title):
    found = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
    found.locator(".main-svg").first.wait_for()
    return found


def traces(page, title):
    return chart(page, title).evaluate("(chart) => chart.data.map(({ name, x, y }) => ({ name, x, y }))")


def click_curve(page, title, x, y):
    before, area = address(page), chart(page, title).locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    (left, right), (low, high) = chart(page, title).evaluate("({ layout }) => [layout.xaxis.range, layout.yaxis.range]")
    box = area.bounding_box()
    page.mouse.move(
        box["x"] + box["width"] * (x - left) / (right - left), box["y"] + box["height"] * (high - y) / (high - low)
    )
    chart(page, title).locator(".hoverlayer .legend").wait_for()
    page.mouse.down()
    page.mouse.up()
    page.wait_for_function("(hash) => location.hash.slice(1) !== hash", arg=urlencode(before))
    settled(page)


def table(page, name):
    head, *rows = (row.locator("th, td").all_text_contents() for row in page.locator(f"#{name} tr").all())
    return [dict(zip(head, row, strict=True)) for row in rows]
