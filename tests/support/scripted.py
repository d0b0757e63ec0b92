"""A real GGUF that recites a script, whatever it is asked, and then ends.

A piece that occurs once in all the scripts is a *milestone*: a token that no prompt tokenizes to. The model's one
attention layer finds the furthest milestone in the context, and the output names the piece after it. The other pieces
(special tokens, single bytes, repeats) are followed by the feed-forward layer, from the milestone and the last token.
"""

from collections import Counter

import gguf
import numpy as np

from tests.support import tiny

_GAP = 25.0  # between logits of neighbouring rank: enough for any ordinary temperature
_CLOSERS = b'"}]0,'


def write(folder, script, *, cues=None, special=(), control=(), end="<|im_end|>", template=tiny.CHATML, context=8192):
    """Write the model and return its path.

    `script` lists pieces (str, or bytes to split a character), each of which becomes one token.
    `cues` maps a text to another script, recited instead if the text is anywhere in the prompt; the last match wins.
    `special` and `control` are user-defined and control tokens, which prompts tokenize to and scripts may use.
    A prompt that ends with one of a script's opening special tokens, such as `<think>`, is continued from there.

    Where a grammar forbids the next piece, the model takes the first later piece allowed, or else ends, or else
    writes single bytes (closing quotes and brackets first) until the grammar lets it go on.
    """
    scripts = {None: script, **(cues or {})}
    scripts = {cue: [p.encode() if isinstance(p, str) else p for p in pieces] for cue, pieces in scripts.items()}
    named = dict.fromkeys([*tiny.SPECIAL_TOKENS, *control, end], gguf.TokenType.CONTROL)
    named |= {text: gguf.TokenType.USER_DEFINED for text in [*special, *(cues or ())] if text not in named}
    ids = {bytes([n]): n for n in range(256)} | {text.encode(): 256 + n for n, text in enumerate(named)}
    counts = Counter(piece for pieces in scripts.values() for piece in pieces if piece not in ids)
    ids |= {piece: 256 + len(named) + n for n, piece in enumerate(counts)}
    milestones = {ids[piece] for piece, count in counts.items() if count == 1}
    chains = {cue and ids[cue.encode()]: [ids[piece] for piece in pieces] for cue, pieces in scripts.items()}

    steps = _steps(chains, milestones, ids[end.encode()], 256 + len(named) + len(counts))
    tensors = _network(steps)
    width, heads = tensors["output_norm.weight"].size, len(tensors["blk.0.attn_q.weight"]) // tiny.HEAD
    spec = tiny.Spec(layers=1, width=width, feed_forward=len(tensors["blk.0.ffn_up.weight"]), context=context)
    vocabulary = named | {tiny.spell(piece): gguf.TokenType.NORMAL for piece in counts}
    metadata = {
        **tiny.hyperparameters("llama", spec),
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": heads,
        "llama.rope.freq_base": 1e30,  # the last pair of channels, which holds the keys, then never turns
        **tiny.tokenizer(vocabulary, ids[end.encode()]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }
    return tiny.save(tiny.named(folder, "scripted", (scripts, metadata)), "llama", metadata, tensors)


def _steps(chains, milestones, end, vocabulary):
    """The logits wanted at each (milestone, last token). A last token of None stands for any not listed."""
    steps = {}
    for milestone, chain in chains.items():
        last = None
        for index, token in enumerate([*chain, end]):
            at_start = milestone in chains and last == ord("\n")  # where most prompts end
            if (milestone, last) in steps or at_start:
                raise ValueError(
                    f"piece {index - 1} of a script is ambiguous; join it to a neighbour to make it unique"
                )
            ranking = list(dict.fromkeys([token, *(t for t in chain[index:] if t in milestones), end, *_CLOSERS]))
            logits = np.full(vocabulary, -_GAP * (len(ranking) + 1), np.float32)
            logits[33:127] += _GAP
            logits[ranking] = _GAP * (1 - np.arange(len(ranking)))
            steps[milestone, last] = logits
            milestone, last = (token, None) if token in milestones else (milestone, token)
    return steps


def _network(steps):
    """Weights that compute `steps`. The residual stream holds a constant and one-hot token, milestone and step."""
    vocabulary = len(next(iter(steps.values())))
    milestones = [milestone for milestone, last in steps if last is None]
    tokens = list(dict.fromkeys([None, *(token for step in steps for token in step)]))
    token_at = {token: 1 + n for n, token in enumerate(tokens)}
    milestone_at = {milestone: 1 + len(tokens) + n for n, milestone in enumerate(milestones)}
    first_step_at = 1 + len(tokens) + len(milestones)
    width, inner, hidden = (_padded(n) for n in (first_step_at + len(steps), len(milestones), len(steps)))

    def zeros(*shape):
        return np.zeros(shape, np.float32)

    embedding, output = zeros(vocabulary, width), zeros(vocabulary, width)
    embedding[:, 0] = 1
    embedding[range(vocabulary), [token_at.get(token, token_at[None]) for token in range(vocabulary)]] = 1

    query, key, value, mixed = zeros(inner, width), zeros(inner, width), zeros(inner, width), zeros(width, inner)
    last_channels = slice(tiny.HEAD - 1, None, tiny.HEAD)
    query[last_channels, 0] = 32 * tiny.HEAD**0.5
    value[0, list(token_at.values())] = 1
    for rank, milestone in enumerate(milestones):
        key[last_channels, token_at[milestone]] = rank
        value[:, token_at[milestone]] = np.arange(inner) == rank
        mixed[milestone_at[milestone], rank] = 1

    gate, up, down = zeros(hidden, width), zeros(hidden, width), zeros(width, hidden)
    for unit, ((milestone, last), logits) in enumerate(steps.items()):
        if last is None:
            output[:, milestone_at[milestone]] = logits
        else:
            gate[unit, [milestone_at[milestone], token_at[last], 0]] = 64, 64, -96  # 32 if both are on, else below -32
            up[unit, 0], down[first_step_at + unit, unit] = 1, 1 / 32
            output[:, first_step_at + unit] = logits - steps[milestone, None]

    def keeping(active):
        """The norm that leaves unchanged a vector with this many ones."""
        return np.full(width, (active / width) ** 0.5, np.float32)

    layer = {"attn_norm": keeping(2), "attn_q": query, "attn_k": key, "attn_v": value, "attn_output": mixed}
    layer |= {"ffn_norm": keeping(3), "ffn_gate": gate, "ffn_up": up, "ffn_down": down}
    ends = {"token_embd.weight": embedding, "output_norm.weight": keeping(3), "output.weight": output}
    return ends | {f"blk.0.{name}.weight": data for name, data in layer.items()}


def _padded(count):
    return -(-count // tiny.HEAD) * tiny.HEAD
