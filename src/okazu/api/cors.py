"""Let pages on the origins in OKAZU_CORS_ORIGINS call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from okazu.settings import Settings


def is_named_origin(settings: Settings, origin: str) -> bool:
    return not {"*", origin}.isdisjoint(_origins(settings))


def _origins(settings: Settings) -> list[str]:
    return [origin.rstrip("/").lower() for origin in settings.cors_origins]


def with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    """It goes outside the check of keys, because a browser's preflight request carries none."""
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=_origins(settings),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[
            "Retry-After",
            "X-Request-ID",
            "X-Should-Retry",
            "X-Okazu-Version",
            "X-Okazu-Answer",
            "X-Okazu-Ignored",
        ],
    )
