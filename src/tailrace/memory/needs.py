"""What each kind of worker needs besides its pools, in bytes. Every term follows an allocation in the code."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.config.settings import Settings
from tailrace.config.settings.algorithm import LOSSES, PAIR_LOSSES
from tailrace.device import CPU, Hardware
from tailrace.engine.builtin.gathered import GATHER_TOKENS
from tailrace.engine.memory import longest_sequence
from tailrace.memory.footprint import Footprint, Models
from tailrace.memory.pools import PoolSizer
from tailrace.model.classifier import BATCH_TOKENS
from tailrace.model.head import chunk_rows
from tailrace.trainer.optimizer import OFFLOAD_PIECE

MB = 10**6
_FLOAT32 = 4
# These are measured on a CPU, and are the same for every model.
_PROCESS, _COMPUTING = 350 * MB, 150 * MB  # Python with torch and transformers; a tokenizer and the kernels' scratch
_HEAP_GAPS = 1.4  # what a layer frees lies between what it keeps, where malloc can use little of it again
# These are allowances on an accelerator.
_CONTEXT = 750 * MB  # the driver's context, the kernels' code and their workspaces
_SYNC_SCRATCH, _COMMUNICATOR, _BUCKETS = 250 * MB, 150 * MB, 1000 * MB


@dataclass
class Need:
    device: Counter[str] = field(default_factory=Counter)
    """By what it is for. For a worker with several devices, it is on each."""
    host: int = 0
    """What it holds beside an accelerator."""

    def __add__(self, other: "Need") -> "Need":
        return Need(self.device + other.device, self.host + other.host)


class Worker(NamedTuple):
    role: str
    rank: int
    streams: bool = False
    """Whether its models' layers stay in host memory, and each comes to the device only while it is computed."""


@dataclass(frozen=True)
class Needs:
    models: Models
    settings: Settings
    hardware: Hardware
    micro_batch: int

    def of(self, worker: Worker) -> Need:
        models, settings = self.models, self.settings
        match worker.role:
            case "trainer":
                need = self._trainer()
            case "rollout" if settings.generates:
                need = self._engine(worker)
            case "validator":
                need = self._validator(worker)
            case "teacher":
                need = self._frozen(models.teachers[worker.rank % len(models.teachers)], worker)
            case "reference":
                need = self._frozen(models.policy, worker, encodes=not settings.reuses_image_features)
            case "reward_model":
                need = self._reward_model()
            case _:
                return self._on_host(runtime=_PROCESS)
        need += self._on_host(runtime=_PROCESS + _COMPUTING)
        return need if self._on_cpu else need + _on_device(runtime=_CONTEXT)

    def pools(self, role: str) -> PoolSizer | None:
        """Return None if such a worker has no engine."""
        if not {"rollout": self.settings.generates, "validator": self.settings.validation_generates}.get(role):
            return None
        return PoolSizer(self.models.policy, self.settings, self._itemsize, validating=role == "validator")

    def _trainer(self) -> Need:
        model, train, size = self.models.policy, self.settings.train, self._itemsize
        encodes = not self.settings.reuses_image_features and train.shards == 1
        held = model.parameters + (model.tower.parameters if encodes else 0) + self._adapters
        trained = self._published // train.shards
        # A shard's rows are float32, as all is in that precision. Such a parameter is its own master.
        has_masters = size < _FLOAT32 and train.shards == 1
        weights = held // train.shards * size + (0 if has_masters else (_FLOAT32 - size) * trained)
        state = _FLOAT32 * trained * (3 if has_masters else 2)
        need = _on_device(weights=weights, gradients=_FLOAT32 * trained, activations=self._training_pass(encodes))
        if train.offload_optimizer:
            need += self._on_host(optimizer=state) + _on_device(sync=3 * _FLOAT32 * min(OFFLOAD_PIECE, trained))
        else:
            need += _on_device(optimizer=state)
        if self.settings.generates:  # the publisher compares each version with the one before
            need += self._on_host(sync=size * trained)
            if not self._on_cpu:
                need += _on_device(sync=_SYNC_SCRATCH + _COMMUNICATOR + (size * trained if size < _FLOAT32 else 0))
        if self.settings.lora.rank:  # to merge the adapters, it reads each weight again and makes it float32
            merging = (size + _FLOAT32) * model.largest_module
            need += self._on_host(export=max(0, merging - need.device["activations"]) if self._on_cpu else merging)
        if train.workers > train.shards and not self._on_cpu:
            need += _on_device(sync=_BUCKETS)
        return need + _on_device(gathered=self._gathered() if train.shards > 1 else 0)

    def _gathered(self) -> int:
        """A shard has the head whole, and FSDP2 gathers the embeddings and two layers, each by way of a buffer."""
        model, size = self.models.policy, self._itemsize
        head = model.sizes.vocabulary * model.sizes.width
        embeddings = max(head, model.outside_layers - head)
        gathered = (head + 2 * (embeddings + 2 * model.largest_layer)) * size
        if self.settings.lora.rank:
            return gathered
        # Gradients are summed in float32: the head's all along, and the others' one module after another.
        return gathered + _FLOAT32 * (head + max(embeddings, 2 * model.largest_layer))

    def _training_pass(self, encodes: bool) -> int:
        model, settings, size = self.models.policy, self.settings, self._itemsize
        sizes, tokens = (
            model.sizes,
            self._pass_tokens(-(-settings.train.groups_per_step // settings.train.mini_batches)),
        )
        kept = model.kept * size + sizes.layers * self._scores(model)
        if settings.train.activation_checkpointing:  # each layer's input, and all of the one that is computed again
            kept = sizes.layers * sizes.width * size + kept // sizes.layers
        if self._on_cpu:
            kept = int(_HEAP_GAPS * kept)
        # Going backward, a layer has the gradient of all that it computed. The head has its input and that gradient.
        in_layer = tokens * (model.working * size + self._scores(model))
        logits = min(tokens, chunk_rows(self._on_cpu)) * sizes.vocabulary
        total = tokens * (kept + 4 * sizes.width * size)
        if self._on_cpu:
            total += in_layer + logits * self._logit_bytes()
        else:  # which come one after another. There torch makes a weight's whole gradient before that is added up.
            gradient = 0 if settings.lora.rank else model.largest_module * size
            total += max(logits * self._logit_bytes(), logits * size + gradient, in_layer + gradient)
        if encodes and settings.model.train_vision:
            return total + tokens * 2 * model.tower.values * size
        return total + (self._encoding(model) if encodes else 0)

    def _logit_bytes(self) -> int:
        """The head's short formula has one buffer where it is compiled, and two more in torch. Autograd has five.

        A replayed mask takes a byte, and the kept tokens one more buffer. Under autograd the mask is kept twice, those
        take three buffers, and so do the sampler's likeliest tokens.
        """
        algorithm, distill = self.settings.algorithm, self.settings.distill
        masks, centers = self.settings.replays_masks, self.settings.centering_top_k > 0
        is_custom = algorithm.loss not in (*LOSSES, *PAIR_LOSSES)
        if (
            is_custom
            or algorithm.entropy_coef
            or (distill.teacher and distill.uses_top_k)
            or self.models.policy.score_cap
        ):
            return self._itemsize + (5 + 3 * masks + 3 * centers) * _FLOAT32 + 2 * masks
        return self._itemsize + (0 if self._on_cpu else 2 * _FLOAT32) + (self._itemsize + 1 if masks else 0)

    def _engine(self, worker: Worker) -> Need:
        model, rollout, size = self.models.policy, self.settings.rollout, self._itemsize
        pools = self.pools(worker.role)
        assert pools is not None
        how = self.settings.eval if pools.validating else rollout
        prompt_tokens = pools.context if self.settings.agent.given else self.settings.data.max_prompt_tokens
        if model.plain:  # it computes a group's prompts at once, and each by itself
            step = pools.group_size * prompt_tokens * (model.working * size + self._scores(model))
        else:
            prefill = min(rollout.prefill_tokens, pools.running * pools.context)
            step = (prefill + pools.running) * model.working * size
        # The sampler is compiled, or has three float32 copies of the logits. To sort them takes five more, and to
        # record the likeliest three.
        sorts = how.top_k is not None or how.top_p < 1 or self.settings.agent.given
        records = self.settings.centering_top_k and not pools.validating
        copies = 8 if sorts else 0 if self._on_cpu else 6 if records else 3
        step += pools.running * model.sizes.vocabulary * (size + copies * _FLOAT32)
        if rollout.engine == "vllm":
            # It loads a layer's new weights beside the old ones, from a whole copy in host memory.
            update = 2 * model.largest_module * size
            ranks = rollout.tensor_parallel
            need = _on_device(weights=model.parameters * size // ranks, sync=update // ranks, activations=step)
            need += self._on_host(sync=model.parameters * size)
        else:
            step += self._encoding(model) + (0 if self._on_cpu or model.plain else self._attention(pools.context))
            need = self._weights(model, worker, model.tower.parameters + self._adapters) + _on_device(activations=step)
        need += self._on_host(sync=self._published * size)  # an update waits there until it is whole
        if self._on_cpu or pools.validating:
            return need
        return need + _on_device(sync=_SYNC_SCRATCH + self.settings.train.shards * _COMMUNICATOR)

    def _attention(self, context: int) -> int:
        """A chunk of a prompt gathers its keys and has a mask. Its scores exist only if no fused kernel takes that."""
        sizes, size = self.models.policy.sizes, self._itemsize
        pairs = min(self.settings.rollout.prefill_tokens, context) * context
        chunk = 2 * context * (sizes.heads + sizes.kv_heads) * sizes.head * size + pairs * (1 + _FLOAT32 + size)
        if not self.hardware.kind.fuses_masks:
            chunk += 2 * pairs * sizes.heads * _FLOAT32
        # Without Triton, decoding gathers keys too, and computes in float32.
        return max(chunk, max(GATHER_TOKENS, context) * 2 * sizes.kv_heads * sizes.head * (size + _FLOAT32))

    def _validator(self, worker: Worker) -> Need:
        models, settings = self.models, self.settings
        need = self._engine(worker) if settings.validation_generates else Need()
        if models.teachers or settings.supervised:  # it also reads its model's distributions
            if settings.rollout.engine == "vllm" or not settings.validation_generates:
                need += self._weights(models.policy, worker, models.policy.tower.parameters + self._adapters)
                need += self._on_host(sync=self._published * self._itemsize)
            need += _on_device(activations=self._scoring_pass(models.policy, groups=settings.data.max_val_prompts))
        for teacher in models.teachers:
            need += self._frozen(teacher, worker, groups=settings.data.max_val_prompts)
        return need + self._reward_model() if settings.validation_generates else need

    def _frozen(self, model: Footprint, worker: Worker, *, encodes: bool = True, groups: int | None = 1) -> Need:
        activations = self._scoring_pass(model, groups) + (self._encoding(model) if encodes else 0)
        return self._weights(model, worker, model.tower.parameters if encodes else 0) + _on_device(
            activations=activations
        )

    def _scoring_pass(self, model: Footprint, groups: int | None) -> int:
        """Its chunks of logits are held in three float32 copies."""
        tokens, size = self._pass_tokens(groups), self._itemsize
        logits = min(tokens, chunk_rows(self._on_cpu)) * model.sizes.vocabulary * (size + 3 * _FLOAT32)
        return tokens * (model.working * size + self._scores(model)) + logits

    def _reward_model(self) -> Need:
        if (model := self.models.reward) is None:
            return Need()
        tokens = max(BATCH_TOKENS, self._longest)
        return _on_device(
            weights=model.parameters * self._itemsize, activations=tokens * model.sizes.working * self._itemsize
        )

    def _weights(self, model: Footprint, worker: Worker, further: int) -> Need:
        whole = (model.parameters + further) * self._itemsize
        away = (model.parameters - model.outside_layers) * self._itemsize if worker.streams else 0
        visiting = model.largest_layer * self._itemsize if worker.streams else 0
        return _on_device(weights=whole - away + visiting) + self._on_host(weights=away)

    def _encoding(self, model: Footprint) -> int:
        """One layer of its tower, on a prompt that is all images."""
        return self.settings.data.max_prompt_tokens * 2 * model.tower.values // model.tower.layers * self._itemsize

    def _scores(self, model: Footprint) -> int:
        """In the plain tier a token has its scores in each layer, in float32 and rounded."""
        return model.sizes.heads * self._longest * (_FLOAT32 + self._itemsize) if model.plain else 0

    def _pass_tokens(self, groups: int | None) -> int:
        """Count the most tokens in one pass over so many groups. What cannot be divided may exceed the budget."""
        settings, response = self.settings, self.settings.rollout.max_response_tokens
        indivisible = self._longest
        if settings.algorithm.name == "dpo":
            indivisible += self._longest if self.models.policy.plain else response
        group = indivisible
        if settings.generates:
            others = settings.responses_per_prompt - 1
            group += others * (self._longest if self.models.policy.plain else response)
        if groups is None or settings.agent.given:
            return max(indivisible, self.micro_batch)
        return max(indivisible, min(self.micro_batch, groups * group))

    @property
    def _longest(self) -> int:
        return longest_sequence(self.settings, self.models.policy.positions)

    @property
    def _adapters(self) -> int:
        return self.settings.lora.rank * self.models.policy.adapters

    @property
    def _published(self) -> int:
        """Count the parameters that are trained. A value head is too small to matter."""
        model = self.models.policy
        tower = model.tower.parameters if self.settings.model.train_vision else 0
        return self._adapters or model.parameters + tower

    @property
    def _itemsize(self) -> int:
        return self.hardware.dtype.itemsize

    @property
    def _on_cpu(self) -> bool:
        return self.hardware.kind == CPU

    def _on_host(self, **parts: int) -> Need:
        return _on_device(**parts) if self._on_cpu else Need(host=sum(parts.values()))


def _on_device(**parts: int) -> Need:
    return Need(Counter(parts))
