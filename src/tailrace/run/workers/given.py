"""The rollout worker when the responses are in the data. It has no engine, and only tokenises them."""

from collections.abc import Collection

from tailrace.data.decoder import Decoder
from tailrace.data.template import Template
from tailrace.engine.interface import Response
from tailrace.group import Prompt
from tailrace.model.files import load_tokenizer, stop_tokens
from tailrace.rewards.thoughts import opens_thoughts
from tailrace.run.plan import Plan
from tailrace.run.prompts import open_template
from tailrace.run.rows import connect, route, to_fields
from tailrace.run.stages import roles
from tailrace.run.workers.generated import Generated
from tailrace.run.workers.leases import Leases
from tailrace.run.workers.link import Link


class GivenResponses:
    """Turns the texts of a row into the tokens that the model would have had to write."""

    def __init__(self, template: Template, decode: Decoder, stops: Collection[int], max_tokens: int) -> None:
        self._template, self._decode, self._stops, self._max_tokens = template, decode, stops, max_tokens
        self._ending = template.end_of_turn(stops)

    def group(self, prompt: Prompt, version: int) -> Generated:
        responses = []
        for text in prompt.responses:
            whole = self._tokens(self._following(prompt, text))
            tokens = whole[: self._max_tokens]
            count = len(tokens)
            responses.append(Response(tokens, [True] * count, [0.0] * count, [version] * count, count == len(whole)))
        return Generated(
            prompt, prompt.tokens, responses, self._decode, prefill=self._template.prefill(prompt.messages)
        )

    def _following(self, prompt: Prompt, text: str) -> str:
        """Fit the start of a text to the end of its prompt."""
        tail = self._decode.tail(prompt.tokens)
        if opens_thoughts(tail):
            tag = tail[max(tail.rfind("<"), tail.rfind("[")) :]  # with the white space after it
            if text.lstrip().startswith(tag.rstrip()):
                text = text.lstrip().removeprefix(tag.rstrip()).removeprefix(tag[len(tag.rstrip()) :])
            return text
        if self._template.continues(prompt.messages) or text[:1].isspace():
            return text
        return self._template.response_lead + text

    def _tokens(self, text: str) -> list[int]:
        """Encode no more of a long text than it takes to pass the limit, by a margin that the cut cannot affect."""
        length = 16 * self._max_tokens + 1024
        tokens = self._template.encode_continuation(text[:length])
        while length < len(text) and len(tokens) < 2 * self._max_tokens + 64:
            length *= 2
            tokens = self._template.encode_continuation(text[:length])
        # A text that was copied from another model's output may spell its end of turn already.
        for place in range(max(0, len(tokens) - 3), len(tokens)):
            if tokens[place] in self._stops and not self._decode(tokens[place:]).strip():
                return tokens[:place] + self._ending
        return tokens + self._ending


def work(plan: Plan, rank: int, link: Link) -> None:
    settings, tokenizer = plan.settings, load_tokenizer(plan.model_folder)
    stops = stop_tokens(plan.model_folder, tokenizer, settings.data.template_options)
    template, decode = open_template(settings, tokenizer), Decoder(tokenizer, stops)
    given = GivenResponses(template, decode, stops, settings.rollout.max_response_tokens)

    leases = Leases(connect(plan.queue_address), plan.role, roles(settings)[plan.role].needs, link.name)
    link.doing("idle", "waiting for prompts")
    for rows in leases.arrivals(lambda: 1, batches=1):
        for row in rows:
            job = row.job()
            group = given.group(job.prompt, job.min_version)
            leases.finish(row, to_fields(group.group) | route(settings, job))
            link.progress += sum(len(response.tokens) for response in group.responses)
