"""The worker that vLLM runs on a CPU."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        """vLLM multiplies by a packed copy of the output layer, and leaves it stale if that layer is tied."""
        super().reload_weights(*args, **kwargs)
        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)
