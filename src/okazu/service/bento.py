"""The class that `@bentoml.service(service_class=okazu.Service)` makes."""

import asyncio
import atexit
import inspect
import sys
from pathlib import Path
from typing import Any

import bentoml
from _bentoml_sdk import Service as BentoService
from bentoml._internal.utils.analytics import usage_stats
from bentoml._internal.utils.uri import join_paths
from bentoml.images import Image
from starlette.applications import Starlette

from okazu.api.app import create_app, no_such_route
from okazu.errors import shown_plainly
from okazu.service.lifeline import report_failure
from okazu.service.middleware import arranged
from okazu.service.worker import engines_running
from okazu.settings import load_settings

# `bentoml serve` has already asked, before okazu could say no.
usage_stats.do_not_track.cache_clear()


class Service(BentoService[Any]):  # type: ignore[misc]
    """A BentoML service that serves the project in the folder of its module."""

    _image: Image | None

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._caller_module = self.inner.__module__
        self._project = (
            Path(sys.modules[self.inner.__module__].__file__ or "service.py").resolve().parent
        )
        self._api = create_app(lambda app: engines_running(app, self._project))
        self.mount_asgi_app(self._api)
        self.config.setdefault("workers", 1)
        self._add_hooks()

    def to_asgi(self, is_main: bool = True) -> Any:
        atexit.register(report_failure)  # until the worker has started
        app = super().to_asgi(is_main)
        assert isinstance(app, Starlette)
        prefix = join_paths(self.path_prefix).rstrip("/")
        app.user_middleware = arranged(app.user_middleware, load_settings().api_key, prefix)
        app.add_exception_handler(404, no_such_route)
        return app

    @property
    def image(self) -> Image | None:
        """Only a build reads it, and before `models` and `config`. BentoML has no hook for one."""
        if self.bento is None and not hasattr(self._image, "cargo"):
            from okazu.service.building import fitted_for_build

            with shown_plainly():
                self._image = fitted_for_build(self, self._image, self._project)
        return self._image

    @image.setter
    def image(self, image: Image | None) -> None:
        self._image = image

    def _add_hooks(self) -> None:
        own_check = getattr(self.inner, "__is_ready__", lambda _: True)

        async def is_ready(instance: object) -> bool:
            if not self._api.state.runner.ready:
                return False
            if inspect.iscoroutinefunction(own_check):
                return bool(await own_check(instance))
            return bool(await asyncio.to_thread(own_check, instance))

        def deploy() -> None:
            from okazu.service.deployment import deploy  # The worker needs none of its imports.

            deploy(self._project, frozen=self.bento is not None, workers=self.config.get("workers"))

        self.inner.__is_ready__ = is_ready
        self.inner._okazu_deploy = bentoml.on_deployment(deploy)
