"""Every algorithm as the papers write it: transformers on padded whole paths, full logits, and loops over tokens.

It shares no code with the package, and reads only the settings and the record's fields. A response is named by its
group and its index.
"""

import statistics

import torch


def paths(group):
    """The segments from a root to each leaf."""
    parents = {segment.parent for segment in group.segments}
    for leaf in range(len(group.segments)):
        if leaf not in parents:
            path = [leaf]
            while group.segments[path[0]].parent is not None:
                path.insert(0, group.segments[path[0]].parent)
            yield path


def responses(group):
    """Each response that has a token, with the indices of its segments."""
    found = {(group, n): [] for n in range(len(group.responses))}
    for index, segment in enumerate(group.segments):
        if segment.response is not None:
            found[group, segment.response].append(index)
    return {response: own for response, own in found.items() if own}


def recorded(groups, name):
    """Each response's rows of a per-token field."""
    found = {}
    for group in groups:
        rest = group.per_token[name]
        for response, own in responses(group).items():
            count = sum(len(group.segments[index].tokens) for index in own)
            found[response], rest = rest[:count], rest[count:]
    return found


def reward(response):
    group, index = response
    return group.responses[index].reward


def outputs(model, groups, temperature):
    """For each response, at its sampled tokens: the distribution, the hidden state and the token.

    `temperature` is for the tokens that were not sampled at one of their own.
    """
    rows = [(group, path) for group in groups for path in paths(group)]
    sequences = [torch.cat([group.segments[index].tokens for index in path]) for group, path in rows]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=2)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
    out, places, found = model(ids, attention_mask=mask, output_hidden_states=True), {}, {}
    for row, (group, path) in enumerate(rows):
        start = 0
        for index in path:  # a segment that is on several paths counts once, on the last of them
            stop = start + len(group.segments[index].tokens)
            places[group, index], start = [(row, column) for column in range(start, stop)], stop
    for group in groups:
        called = recorded([group], "temperature") if "temperature" in group.per_token else {}
        for response, own in responses(group).items():
            divisor = torch.tensor([[t or temperature] for t in called[response].tolist()]) if called else temperature
            row, column = torch.tensor([place for index in own for place in places[group, index]]).T
            probabilities = (out.logits[row, column - 1].double() / divisor).softmax(-1)
            found[response] = probabilities, out.hidden_states[-1][row, column - 1], ids[row, column]
    return found


def logprobs(output):
    probabilities, _, tokens = output
    return probabilities[range(len(tokens)), tokens].log()


def among(output, kept):
    """The same output, with its probabilities normalised over the kept tokens."""
    probabilities, hidden, tokens = output
    return probabilities * kept / (probabilities * kept).sum(1, keepdim=True), hidden, tokens


def centering(p, ids, q, f):
    """What score centering takes from a token's f log p, as its paper has it. `q` is that of the tokens `ids`."""
    top = p[ids]
    r = (1 - q.sum()).clamp(min=1e-6) / (1 - top.sum()).clamp(min=1e-6)
    factors = (q * f(top / q) - r * f(1 / r) * top).detach()
    return (factors * top.log()).sum()


def later_centering(p, start, ids, q, f):
    """The same after a step's first update. Its factors stay those of the step's `start`, and add up to 0."""
    rest = torch.ones_like(p).index_fill(0, ids, 0)
    outcomes = [(p[id], start[id], own) for id, own in zip(ids, q, strict=True)]
    if start @ rest:
        outcomes.append((p @ rest, start @ rest, 1 - q.sum()))
    total = sum(own * f(was / own) for _, was, own in outcomes)
    return sum((own * f(was / own) - total * was) * now.log() for now, was, own in outcomes)


def estimate(name, gap):
    return {"k1": gap, "abs": gap.abs(), "k2": gap**2 / 2, "k3": ((-gap).exp() + gap - 1).clamp(-10, 10)}[name]


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


class Plain:
    def __init__(self, settings, model, reference=None, teacher=None, value_head=None):
        self.settings, self.a, self.temperature = settings, settings.algorithm, settings.rollout.temperature
        self.model, self.reference, self.teacher, self.value_head = model, reference, teacher, value_head
        self.rewarded = settings.reward.function != "none" and settings.distill.task_coef > 0

    def losses(self, groups):
        """One for each update, of the model as it is then."""
        kept = [[n for n in responses(group) if reward(n) is not None or not self.rewarded] for group in groups]
        kept = [[(group, n) for group, n in fellows if not group.responses[n].greedy] for fellows in kept]
        masked = "kept" in groups[0].per_token  # the tests keep the masks there too, as booleans
        self.masks = recorded(groups, "kept") if masked else {n: 1 for fellows in kept for n in fellows}
        self.sampler = recorded(groups, "rollout_kept_logprobs" if masked else "rollout_logprobs")
        self.sampled = recorded(groups, "rollout_logprobs")
        if "centering" in self.a.correction:
            self.likeliest = recorded(groups, "rollout_topk_ids"), recorded(groups, "rollout_topk_logprobs")
        with torch.no_grad():
            start = outputs(self.model, groups, self.temperature)
            self.start = {n: among(start[n], self.masks[n]) for fellows in kept for n in fellows}
            self.old = {response: logprobs(output) for response, output in self.start.items()}
            self.untruncated = {response: logprobs(output) for response, output in start.items()}
            if self.a.correction == "ratio":
                self.old, self.untruncated = self.sampler, recorded(groups, "rollout_logprobs")
            self.values = self.value_head and {n: self.value_head(hidden)[:, 0] for n, (_, hidden, _) in start.items()}
            self.fixed = self.reference and outputs(self.reference, groups, self.temperature)
            self.taught = self.teacher and outputs(self.teacher, groups, self.temperature)
        if self.rewarded:
            self.credit(kept)
        size = len(groups) // self.settings.train.mini_batches
        for update, first in enumerate(list(range(0, len(groups), size)) * self.settings.train.passes):
            self.update = update
            now = outputs(self.model, groups, self.temperature)
            batch = [n for fellows in kept[first : first + size] for n in fellows]
            if self.a.loss in ("clip_cov", "kl_cov"):
                self.restrain(batch)
            losses = [self.token_losses(n, now[n]) for n in batch]
            total = sum(loss.sum() for loss in losses)
            yield {
                "token-mean": torch.cat(losses).mean(),
                "token-sum": total,
                "seq-mean-token-sum": total / len(losses),
                "seq-mean-token-mean": sum(loss.mean() for loss in losses) / len(losses),
                "seq-mean-token-sum-norm": total / len(losses) / self.settings.rollout.max_response_tokens,
            }[self.a.aggregation]

    def credit(self, kept):
        a, self.advantages, self.returns, every_total = self.a, {}, {}, []
        for fellows in kept:
            rewards = {n: [0.0] * (len(self.old[n]) - 1) + [reward(n)] for n in fellows}
            if a.kl_reward_coef:
                for n in fellows:
                    gaps = (self.untruncated[n] - logprobs(self.fixed[n])).tolist()
                    rewards[n] = [r - a.kl_reward_coef * gap for r, gap in zip(rewards[n], gaps, strict=True)]
            totals = [sum(own) for own in rewards.values()]
            every_total += totals
            for index, (n, own) in enumerate(rewards.items()):
                if a.advantage == "remax":
                    baseline = sum(response.reward for response in n[0].responses if response.greedy)
                    self.advantages[n] = torch.tensor([sum(own[t:]) - baseline for t in range(len(own))])
                    continue
                if a.advantage in ("gae", "reinforce_plus_plus"):
                    values = [*self.values[n].tolist(), 0] if a.advantage == "gae" else [0] * (len(own) + 1)
                    lam, found = a.gae_lambda if a.advantage == "gae" else 1, [0]
                    for t in reversed(range(len(own))):
                        found.insert(0, own[t] + a.gamma * values[t + 1] - values[t] + a.gamma * lam * found[0])
                    self.advantages[n] = torch.tensor(found[:-1])
                    self.returns[n] = self.advantages[n] + torch.tensor(values[:-1])
                    continue
                others = totals[:index] + totals[index + 1 :] if a.advantage == "rloo" else totals
                advantage = totals[index] - statistics.mean(others)
                advantage /= statistics.stdev(totals) + 1e-6 if a.advantage == "grpo" else 1
                self.advantages[n] = torch.full((len(own),), advantage)
        if a.advantage == "gpg":
            alpha = len(every_total) / sum(total != 0 for total in every_total)
            self.advantages = {n: alpha * x for n, x in self.advantages.items()}
        if a.advantage in ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline"):
            every = torch.cat(list(self.advantages.values()))
            self.advantages = {n: (x - every.mean()) / (every.var() + 1e-8).sqrt() for n, x in self.advantages.items()}

    def restrain(self, batch):
        """Clip-cov is taken to restrain every candidate, so that there is nothing to draw."""
        tokens = [(n, t) for n in batch for t in range(len(self.sampled[n]))]
        logprob, advantage = ({(n, t): own[n][t].item() for n, t in tokens} for own in (self.sampled, self.advantages))
        mean_logprob, mean_advantage = statistics.mean(logprob.values()), statistics.mean(advantage.values())
        cov = {token: (logprob[token] - mean_logprob) * (advantage[token] - mean_advantage) for token in tokens}
        if self.a.loss == "clip_cov":
            chosen = [token for token in tokens if self.a.cov_bounds[0] < cov[token] < self.a.cov_bounds[1]]
            assert 0 < len(chosen) <= self.a.cov_fraction * len(tokens)
        else:
            chosen = sorted(tokens, key=cov.get, reverse=True)[: max(1, int(self.a.cov_fraction * len(tokens)))]
        self.restrained = {n: torch.tensor([(n, t) in chosen for t in range(len(self.sampled[n]))]) for n in batch}

    def accepted(self, lag):
        """1 for each token of a response that passes every rule of rejection sampling, and 0 for the others."""
        accepted = torch.ones_like(lag)
        for name, bound in self.a.rejection.items():
            each = {"k1": -lag, "k2": lag**2 / 2, "k3": lag.exp() - 1 - lag}[name[-2:]]
            value = {"token": each, "seq_sum": each.sum(), "seq_mean": each.mean(), "seq_max": each.max()}[name[:-3]]
            if name.endswith("k1"):
                low, high = bound if isinstance(bound, tuple) else (1 / bound, bound)
                accepted *= (low <= value.exp()) & (value.exp() <= high)
            else:
                accepted *= value <= bound
        return accepted

    def clipped(self, ratio, advantage, dual=True, bounds=None):
        low, high, most = bounds or (self.a.clip_low, self.a.clip_high, self.a.clip_dual)
        loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
        return torch.where(advantage < 0, torch.minimum(loss, -advantage * most), loss) if dual else loss

    def token_losses(self, response, output):
        a, (p, hidden, _), whole_new, old = self.a, output, logprobs(output), self.old[response]
        new = logprobs(replayed := among(output, self.masks[response]))
        lag, ratio, loss = old - self.sampler[response], (new - old).exp(), 0
        weight = {"token": lag.exp(), "token_score_centering": lag.exp(), "sequence": lag.sum().exp()}
        weight = weight.get(a.correction, torch.ones(())).clamp(max=a.correction_cap)
        if a.rejection:  # under `ratio` nothing is measured at the start, so the lag is that of the present weights
            weight = weight * self.accepted((new.detach() if a.correction == "ratio" else old) - self.sampler[response])
        if self.rewarded:
            advantage = self.advantages[response]
            if a.loss == "gspo":  # the paper's two forms; the second is for tokens that weigh differently
                whole = (new - old).mean().exp()
                by_token = whole.detach() * new.exp() / new.exp().detach()
                policy = self.clipped(
                    whole if a.correction in ("sequence", "ratio", "none") else by_token, advantage, dual=False
                )
            elif a.loss == "cispo":
                policy = -ratio.detach().clamp(1 - a.clip_low, 1 + a.clip_high) * advantage * new
            elif a.loss == "gmpo":
                sign, gap = advantage.sign(), new - old
                held = sign * torch.minimum(sign * gap, sign * gap.clamp(-a.clip_low, a.clip_high))
                policy = (-advantage.mean() * held.mean().exp()).expand_as(new)
                weight = weight.log().mean().exp()
            elif a.loss == "sapo":
                tau = torch.tensor([a.sapo_temperatures[0 if own > 0 else 1] for own in advantage])
                policy = -advantage * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
            elif a.loss == "reinforce":
                policy = -advantage * new
            elif a.loss == "clip_cov":
                policy = self.clipped(ratio, advantage, dual=False) * ~self.restrained[response]
            elif a.loss == "kl_cov":
                policy = -advantage * ratio + a.cov_kl_coef * self.restrained[response] * (new - old).abs()
            else:
                policy = self.clipped(ratio, advantage)
            loss += self.settings.distill.task_coef * (weight * policy - self.centered(response, replayed, policy, new))
        loss += a.entropy_coef * (p * p.log()).sum(-1)
        if a.kl_coef:
            loss += a.kl_coef * estimate(a.kl_estimator, whole_new - logprobs(self.fixed[response]))
        if self.value_head:
            value, was, target = self.value_head(hidden)[:, 0], self.values[response], self.returns[response]
            near = was + (value - was).clamp(-a.value_clip, a.value_clip)
            loss += a.value_coef * torch.maximum((value - target) ** 2, (near - target) ** 2) / 2
        if self.teacher:
            distill = self.distillation(p, whole_new, self.taught[response])
            if self.settings.distill.loss == "k1":
                distill = self.clipped(ratio, -distill.detach(), bounds=(0.2, 0.2, 3))
                distill = weight * distill - self.centered(response, replayed, distill, new)
            loss += self.settings.distill.coef * distill
        return loss

    def centered(self, response, output, policy, new):
        """Zeros with the gradient of score centering's term. Its factor is the loss's slope: -A, unless clipped."""
        if "centering" not in self.a.correction:
            return 0
        cap, terms = self.a.correction_cap, []
        f = (lambda ratio: ratio.clamp(max=cap)) if "token" in self.a.correction else torch.ones_like
        rows = output[0], self.start[response][0], self.likeliest[0][response], self.likeliest[1][response]
        for p, start, ids, sampler in zip(*rows, strict=True):
            q = sampler[:-1].double().exp()
            ids, q = ids[q > 0].long(), q[q > 0]
            terms.append(later_centering(p, start, ids, q, f) if self.update else centering(p, ids, q, f))
        (slopes,) = torch.autograd.grad(policy.sum(), new, retain_graph=True)
        return slopes * (torch.stack(terms) - torch.stack(terms).detach())

    def distillation(self, student, new, taught):
        d, limit = self.settings.distill, self.settings.distill.max_loss or torch.inf
        if d.loss not in ("forward_kl", "reverse_kl", "jsd"):
            return estimate(d.loss, new - logprobs(taught)).clamp(-limit, limit)
        teacher = taught[0]
        if d.top_k < teacher.shape[1]:
            tops = [p.gather(1, teacher.topk(d.top_k).indices) for p in (teacher, student)]
            teacher, student = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops)
        mixture = d.jsd_beta * teacher + (1 - d.jsd_beta) * student
        return {
            "forward_kl": kl(teacher, student),
            "reverse_kl": kl(student, teacher),
            "jsd": d.jsd_beta * kl(teacher, mixture) + (1 - d.jsd_beta) * kl(student, mixture),
        }[d.loss].clamp(-limit, limit)
