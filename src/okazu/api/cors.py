"""Let pages on the origins in OKAZU_CORS_ORIGINS call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from okazu.settings import Settings


def with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    """It goes outside the check of keys, because a browser's preflight request carries none."""
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_origins],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[
            "Retry-After",
            "X-Request-ID",
            "X-Should-Retry",
            "X-Okazu-Version",
            "X-Okazu-Answer",
        ],
    )
