"""gemmcore's entry point for vLLM. It adds the name in `--quantization gemmcore`, and nothing else.

vLLM calls it in every process of everyone who has the package. It stands outside the package so that gemmcore
is imported only for those who ask for it.
"""

import logging
from typing import Any

NAME = "gemmcore"
KNOWN_VERSIONS = ("0.35",)
"""The releases of vLLM whose hooks the plugin is written for."""


def register() -> None:
    """Give vLLM a quantisation config that becomes the real one when it is made."""
    try:
        from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
    except ImportError as error:
        logging.getLogger(__name__).warning("%s (%s)", _unknown_version(), error)
        return

    class OnRequest(QuantizationConfig):  # type: ignore[misc]
        def __new__(cls, checkpoint: dict[str, Any] | None = None) -> Any:
            check_version()
            from gemmcore.integrations.vllm.config import GemmcoreConfig

            return GemmcoreConfig(checkpoint)

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return cls(config)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(
            cls, config: Any, asked: str | None, *_: Any, **__: Any
        ) -> str | None:
            """Claims any checkpoint, if the user asked."""
            return NAME if asked == NAME else None

    register_quantization_config(NAME)(OnRequest)


def check_version() -> None:
    """Raise unless this vLLM is one that the plugin knows."""
    from vllm import __version__

    if ".".join(__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        from gemmcore import BackendUnavailableError

        raise BackendUnavailableError(_unknown_version())


def _unknown_version() -> str:
    from vllm import __version__

    return f"--quantization {NAME} needs vLLM {' or '.join(KNOWN_VERSIONS)}, and this is vLLM {__version__}"
