"""The sampler as plain loops over one row, in float64, sorting wherever that is simplest. Shares no code with it."""

import math
from collections import Counter

import numpy as np

LETTERS = dict(
    zip(
        "edtskypmxa",
        ["penalties", "dry", "temperature", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "adaptive_p"],
        strict=True,
    )
)


class TooClose(Exception):
    """A comparison is within float32 rounding of a tie, so either outcome would be right."""


def check_clear(values, line, margin):
    gaps = np.abs(np.asarray(values) - line)
    if ((gaps > 0) & (gaps < margin)).any():
        raise TooClose


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def live(logits):
    return np.flatnonzero(logits > -np.inf)


def ranked(logits):
    return np.argsort(-logits, kind="stable")[: len(live(logits))]


def only(logits, tokens):
    result = np.full_like(logits, -np.inf)
    result[tokens] = logits[tokens]
    return result


def first(logits, order, count):
    kept = order[: max(count, 1)]
    check_clear(logits[order[count : count + 1]], logits[kept[-1]], 2e-6)
    return only(logits, kept)


def clip(logits):
    return np.where(logits > -np.inf, np.clip(logits, -1e30, 1e30), -np.inf)


def entropy(logits):
    p = softmax(logits)
    return -(p[p > 0] * np.log(p[p > 0])).sum()


def penalties(logits, scaled, counted, repeat, frequency, presence):
    logits = logits.copy()
    for token in set(scaled):
        logits[token] = logits[token] / repeat if logits[token] > 0 else logits[token] * repeat
    for token, count in Counter(counted).items():
        logits[token] -= count * frequency + presence
    return clip(logits)


def last(tokens, count):
    return list(tokens[max(0, len(tokens) - count) :])


def dry(logits, history, multiplier, base, allowed, last_n, breakers):
    w = last(history, last_n)
    n = limit = len(w)
    for i in range(n):
        if sizes := [len(breaker) for breaker in breakers if w[i : i + len(breaker)] == list(breaker)]:
            limit = n - i - max(sizes)
    if n <= allowed or limit < allowed:
        return logits
    longest = {}
    for j in range(n - 1):
        m = 0
        while m <= j and m < limit and w[j - m] == w[n - 1 - m]:
            m += 1
        if m >= allowed and [w[j + 1]] not in map(list, breakers):
            longest[w[j + 1]] = max(m, longest.get(w[j + 1], 0))
    logits = logits.copy()
    for token, m in longest.items():
        exponent = min(m - allowed, int(88.7228391 / math.log(base))) if base > 1.000001 else m - allowed
        logits[token] -= multiplier * base**exponent
    return clip(logits)


def temperature(logits, value, spread=0, exponent=1):
    if value >= 1e-5 and spread > 0:
        if len(live(logits)) == 1:
            return logits
        low = max(0, value - spread)
        value = low + (value + spread - low) * (entropy(logits) / math.log(len(live(logits)))) ** exponent
    return first(logits, ranked(logits), 1) if value < 1e-5 else clip(logits / value)


def from_floor(logits, floor, least=1):
    check_clear(logits, floor, 5e-6)
    return first(logits, ranked(logits), max(least, (logits >= floor).sum()))


def top_n_sigma(logits, n):
    return from_floor(logits, logits.max() - n * logits[live(logits)].std()) if n > 0 else logits


def top_k(logits, k):
    return first(logits, ranked(logits), k) if k > 0 else logits


def typical(logits, p, min_keep=1):
    if p == 1:
        return logits
    order = ranked(logits)
    surprise = np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[order]
    distance = np.abs(surprise - entropy(logits))
    order, distance = order[np.argsort(distance, kind="stable")], np.sort(distance)
    totals = np.cumsum(softmax(logits)[order])
    check_clear(totals, p, 1e-6 * p)
    count = max((totals <= p).sum() + 1, min_keep)
    check_clear(distance[count : count + 1], distance[:count][-1], 1e-5)
    return only(logits, order[:count])


def top_p(logits, p, min_keep=1):
    if p == 1:
        return logits
    order = ranked(logits)
    totals = np.cumsum(softmax(logits)[order])
    check_clear(totals, p - 1e-6, 5e-7)
    return first(logits, order, max((totals < p - 1e-6).sum() + 1, min_keep))


def min_p(logits, ratio, min_keep=1):
    return from_floor(logits, logits.max() + math.log(ratio), min_keep) if ratio else logits


def xtc(logits, threshold, min_keep=1):
    order = ranked(logits)
    p = softmax(logits)[order]
    check_clear(p, threshold, 1e-5 * threshold)
    c = (p >= threshold).sum()
    if threshold <= 0.5 and c >= 2 and len(order) - (c - 1) >= min(len(order), max(1, min_keep)):
        return only(logits, order[c - 1 :])
    return logits


def mirostat_1(logits, mu):
    head = logits[ranked(logits)[:100]]
    steps = np.array([math.log((i + 1) / i) for i in range(1, len(head))])
    if len(head) == 1 or (s := steps @ (head[:-1] - head[1:]) / (steps @ steps)) < 1e-6:
        return logits
    with np.errstate(over="ignore"):
        k = min(((s - 1) * 2**mu / (1 - len(logits) ** (1 - s))) ** (1 / s), len(logits) + 0.5)
    check_clear(k, round(k), 1e-5 * k)
    return top_k(logits, max(1, int(k)))


def mirostat_2(logits, mu):
    return from_floor(logits, np.logaddexp.reduce(logits) - mu * math.log(2))


def adaptive_p(logits, target, recent):
    z = np.abs(softmax(logits) - min(1, max(0, 2 * target - recent))) / 0.3
    return np.where(logits > -np.inf, 5 - 10 * z**2 / (1 + z), -np.inf)


class Choice:
    """One sequence. `fields` are the request's own; `p` supplies the defaults and nothing else."""

    def __init__(self, fields, p, prompt, end_ids=(), breakers=()):
        self.fields, self.p, self.prompt, self.output = fields, p, list(prompt), []
        self.stop_set, self.breakers = [*end_ids, *p.stop_token_ids], breakers
        self.mu = 2 * p.mirostat_tau
        self.total, self.weight = p.adaptive_target / (1 - p.adaptive_decay), 1 / (1 - p.adaptive_decay)
        self.order = [LETTERS[letter] for letter in fields.get("samplers", LETTERS)]

    def distribution(self, logits, allowed, coin):
        p, history = self.p, self.prompt + self.output
        logits = logits.astype(np.float64)
        for token, bias in self.fields.get("logit_bias", ()):
            logits[token] += -np.inf if bias is False else bias
        logits[~allowed] = -np.inf
        if len(self.output) < p.min_tokens and set(live(logits)) - set(self.stop_set):
            logits[self.stop_set] = -np.inf

        if p.mirostat:
            cut = mirostat_1 if p.mirostat == 1 else mirostat_2
            self.before = softmax(cut(temperature(logits, p.temperature), self.mu))
            return self.before

        scaled = history if p.repetition_penalty != 1 else last(history, p.repeat_last_n)
        counted = last(history, p.repeat_last_n) if "repeat_last_n" in self.fields else self.output
        repeat = p.repetition_penalty if p.repetition_penalty != 1 else p.repeat_penalty
        dry_settings = p.dry_multiplier, p.dry_base, p.dry_allowed_length, p.dry_penalty_last_n, self.breakers
        stages = {
            "penalties": lambda x: penalties(x, scaled, counted, repeat, p.frequency_penalty, p.presence_penalty),
            "dry": lambda x: dry(x, history, *dry_settings) if p.dry_multiplier else x,
            "temperature": lambda x: temperature(x, p.temperature, p.dynatemp_range, p.dynatemp_exponent),
            "top_n_sigma": lambda x: top_n_sigma(x, p.top_n_sigma),
            "top_k": lambda x: top_k(x, p.top_k),
            "typ_p": lambda x: typical(x, p.typical_p, p.min_keep),
            "top_p": lambda x: top_p(x, p.top_p, p.min_keep),
            "min_p": lambda x: min_p(x, p.min_p, p.min_keep),
            "xtc": lambda x: xtc(x, p.xtc_threshold, p.min_keep) if coin < p.xtc_probability else x,
            "adaptive_p": lambda x: x,
        }
        for name in self.order:
            logits = stages[name](logits)
        self.before = softmax(logits)
        if p.adaptive_target >= 0 and "adaptive_p" in self.order:
            return softmax(adaptive_p(logits, p.adaptive_target, self.total / self.weight))
        return self.before

    def accept(self, token):
        p, probability = self.p, self.before[token]
        self.output.append(token)
        if p.mirostat:
            self.mu -= p.mirostat_eta * (-math.log2(probability) - p.mirostat_tau)
        self.total, self.weight = probability + p.adaptive_decay * self.total, 1 + p.adaptive_decay * self.weight
