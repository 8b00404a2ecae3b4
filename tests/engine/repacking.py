"""vLLM 0.32 on the CPU rearranges a mixture's experts when it first loads them, and forgets to when it reloads them.

This worker makes up for that, so that the rest of the way from the trainer's experts to vLLM's can be tested.
"""

from vllm.v1.worker.cpu_worker import CPUWorker

from tailrace.engine.vllm.plugins import Loader


class Worker(CPUWorker, Loader):  # vLLM refuses to mix in an extension that an earlier engine gave to the base class
    def reload_weights(self, *args, **kwargs):
        super().reload_weights(*args, **kwargs)
        for layer in self.get_model().modules():
            if "w13_weight" in dict(layer.named_parameters(recurse=False)):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
