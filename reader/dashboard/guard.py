"""What every request passes first, and what every response carries."""

import hmac
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runfold.reader.dashboard.access import names_loopback

_TOKEN_PAGE = Path(__file__).with_name("static") / "token.html"
_FORM_BYTES = 4096
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_HEADERS = {
    # plotly.js adds <style> elements whose text differs by release, so no hash can allow them.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' blob: data:; "  # A chart passes through both on its way to a PNG.
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


class Guard:
    """Without a token only requests for a loopback name pass, which defeats DNS rebinding."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = await self._intercept(Request(scope, receive)) or self._app
        await answer(scope, receive, send_with_headers)

    async def _intercept(self, request: Request) -> Response | None:
        if self._token is None:
            if names_loopback(request.headers.get("host", "")):
                return None
            why = "Open this dashboard as localhost or 127.0.0.1. Any other name needs a token."
            return PlainTextResponse(why, 403)
        # Browsers share cookies between ports, and one machine may run several dashboards.
        cookie = f"runfold-{request.scope['server'][1]}"
        is_page = request.scope["path"] == "/"
        is_form = is_page and request.method == "POST"
        # A "+" that was pasted into the address bar arrives as a space.
        in_link = request.query_params.get("token", "").replace(" ", "+")
        given = await _typed_token(request) if is_form else in_link
        if self._is_token(given):
            # The token moves out of the address bar, so that a link to a view can be shared.
            rest = request.url.remove_query_params("token").query
            response = RedirectResponse(f"?{rest}", 303)
            response.set_cookie(cookie, self._token, httponly=True)
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if not is_form and self._is_token(
            bearer if scheme.lower() == "bearer" else request.cookies.get(cookie, "")
        ):
            return None
        if is_page:
            page = _TOKEN_PAGE.read_text(encoding="utf-8")
            shown = page.replace('"alert" hidden', '"alert"') if given else page
            return HTMLResponse(shown, 401, _CHALLENGE)
        return PlainTextResponse("This dashboard needs its token.", 401, _CHALLENGE)

    def _is_token(self, given: str) -> bool:
        return self._token is not None and hmac.compare_digest(given.encode(), self._token.encode())


async def _typed_token(request: Request) -> str:
    """From the form, which is posted so that the token is in no proxy's log."""
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_BYTES:
                break
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0].strip()
