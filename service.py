import bentoml

import okazu


@bentoml.service(name="okazu", service_class=okazu.Service)
class svc:
    """Serves models/ and adapters/ through an OpenAI-compatible API under /v1.

    Add `@bentoml.api` methods of your own here: they share its port and its API key.
    """
