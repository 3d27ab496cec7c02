"""The class that `@bentoml.service(service_class=okazu.Service)` makes."""

import asyncio
import atexit
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bentoml
from bentoml.images import Image
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Route

from okazu.api import playground
from okazu.api.app import add_admin_routes, create_app, no_such_route
from okazu.bentoml_internals import Service as BentoService
from okazu.bentoml_internals import (
    do_not_track,
    join_paths,
    set_defining_module,
)
from okazu.errors import shown_plainly
from okazu.service.connections import close_stalled_connections
from okazu.service.logs import format_logs
from okazu.service.metrics import keep_metrics_in_memory
from okazu.service.middleware import arranged
from okazu.service.parent_watch import report_failure
from okazu.service.prompt_api import prompt_api
from okazu.service.worker import engines_running
from okazu.settings import load_settings

# `bentoml serve` has already asked, before okazu could say no.
do_not_track.cache_clear()


class Service(BentoService[Any]):  # type: ignore[misc]
    """A BentoML service that serves the project in the folder of its module."""

    _image: Image | None

    def __attrs_post_init__(self) -> None:
        self._adds_prompt = not hasattr(self.inner, "prompt")
        if self._adds_prompt:
            self.inner.prompt = prompt_api()
        super().__attrs_post_init__()
        set_defining_module(self, self.inner.__module__)
        self._project = (
            Path(sys.modules[self.inner.__module__].__file__ or "service.py").resolve().parent
        )
        self._api = create_app(engines_running)
        self.mount_asgi_app(self._api)
        self.config.setdefault("workers", 1)
        self._add_hooks()

    def to_asgi(self, is_main: bool = True) -> Any:
        atexit.register(report_failure)  # until the worker has started
        settings, prefix = load_settings(), join_paths(self.path_prefix).rstrip("/")
        format_logs(settings)
        close_stalled_connections()
        if is_main and not self.dependencies:  # Several services report through those files.
            keep_metrics_in_memory()
        if settings.admin_key:
            add_admin_routes(self._api)
        app = super().to_asgi(is_main)
        assert isinstance(app, Starlette)
        if self._adds_prompt and is_main:
            app.router.routes[:] = [r for r in app.routes if getattr(r, "name", "") != "prompt"]
        # BentoML's own page would load a tracker and images from other hosts.
        doors = [
            each.route(prefix) for each in playground.ENDPOINTS if each.path in playground.DOORS
        ]
        app.router.routes[:0] = [
            *doors,
            Route("/", lambda _: RedirectResponse(f".{prefix}/playground")),
        ]
        mounted = [each for each, _, _ in self.mount_apps if each is not self._api]
        own = [
            route
            for route in app.routes
            if getattr(route, "name", "") in self.apis or getattr(route, "app", None) in mounted
        ]
        paths = set(self.schema()["paths"])
        app.user_middleware = arranged(app.user_middleware, settings, prefix, paths, own)
        app.add_exception_handler(404, no_such_route)
        return app

    @property
    def image(self) -> Image | None:
        """Only a build reads it, and before `models` and `config`. BentoML has no hook for one."""
        if self.bento is None and not hasattr(self._image, "payload"):
            from okazu.service.build_hook import fitted_for_build

            with shown_plainly():
                self._image = fitted_for_build(self, self._image, self._project)
        return self._image

    @image.setter
    def image(self, image: Image | None) -> None:
        self._image = image

    def _add_hooks(self) -> None:
        own_check = getattr(self.inner, "__is_ready__", None)
        own_metrics = getattr(self.inner, "__metrics__", None)

        async def is_ready(instance: object) -> bool:
            if not self._api.state.runner.ready:
                return False
            return not own_check or bool(await _called(own_check, instance))

        async def metrics(instance: object, text: str) -> str:
            text += self._api.state.runner.metrics()
            return str(await _called(own_metrics, instance, text)) if own_metrics else text

        def deploy() -> None:
            from okazu.service.deployment_hook import (
                deploy,  # The worker needs none of its imports.
            )

            deploy(self._project, frozen=self.bento is not None, workers=self.config.get("workers"))

        self.inner.__is_ready__ = is_ready
        self.inner.__metrics__ = metrics
        self.inner._okazu_deploy = bentoml.on_deployment(deploy)


async def _called(method: Callable[..., Any], *arguments: object) -> object:
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    return await asyncio.to_thread(method, *arguments)
