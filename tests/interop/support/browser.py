"""As much of a browser as signing in takes: cookies, redirects and forms."""

from collections.abc import Mapping
from html.parser import HTMLParser

import httpx

from support.process import PATIENCE


class Form(HTMLParser):
    """The action and the inputs of a page's only form, less its buttons."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.action: str | None = None
        self.fields: dict[str, str | None] = {}
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        name = attributes.get("name")
        if tag == "form":
            self.action = attributes["action"]
        elif tag == "input" and name and attributes.get("type") != "submit":
            self.fields[name] = attributes.get("value")


def browse(url: str, typed: Mapping[str, str], *, within: str) -> str:
    """Opens `url` with no cookies, and submits each form with the fields of `typed` filled in.

    Returns the first address that does not begin with `within`, without opening it, or else that
    of the first page without a form. A form that comes back for a field of `typed` is a failure.
    """
    untyped = dict(typed)
    with httpx.Client(
        headers={"Accept": "text/html"}, timeout=PATIENCE, trust_env=False
    ) as browser:
        page = browser.get(url)
        for _ in range(20):
            # Browsers count loopback as secure, and httpx does not.
            for cookie in browser.cookies.jar:
                cookie.secure = False
            if page.has_redirect_location:
                target = str(page.url.join(page.headers["location"]))
                if not target.startswith(within):
                    return target
                page = browser.get(target)
                continue
            assert page.is_success, f"{page.url} answered {page.status_code}: {page.text}"
            form = Form(page.text)
            if form.action is None:
                return str(page.url)
            again = form.fields.keys() & (typed.keys() - untyped.keys())
            assert not again, f"{page.url} asks again for {again}: {page.text}"
            filled = {name: untyped.pop(name, value or "") for name, value in form.fields.items()}
            page = browser.post(page.url.join(form.action), data=filled)
    raise AssertionError(f"signing in never ended; the last page was {page.text}")
