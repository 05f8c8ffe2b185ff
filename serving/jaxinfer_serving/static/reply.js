// An assistant's message as data, built from a stream's chunks. It is stored as it is.

const LONGEST_PIECE = 8; // tokens, after which bytes that are no character are shown anyway

export const newReply = () => ({
  role: "assistant",
  content: "",
  reasoning: "",
  pieces: [], // { text, logprob, first, top }: a token, or all the tokens of a character, from token number `first`
  tokens: 0,
  reasoningTokens: 0,
  rate: null, // tokens a second
  note: "",
  error: "",
});

export class ReplyWriter {
  #reply;
  #held = []; // tokens that end in the middle of a character
  #first = null; // when the first tokens came, and how many: reading the prompt is no part of the speed

  constructor(reply) {
    this.#reply = reply;
  }

  add({ choices, usage }) {
    const reply = this.#reply;
    for (const { delta, logprobs, finish_reason } of choices) {
      reply.reasoning += delta.reasoning_content ?? "";
      reply.content += delta.content ?? "";
      if (logprobs?.content.length) this.#addTokens(logprobs.content);
      if (finish_reason === "length") reply.note = "token limit reached";
    }
    if (reply.reasoning && !reply.content) reply.reasoningTokens = reply.tokens;
    if (reply.reasoning && usage) reply.reasoningTokens = usage.completion_tokens_details.reasoning_tokens;
  }

  #addTokens(entries) {
    const reply = this.#reply;
    for (const entry of entries) {
      reply.tokens += 1;
      this.#held.push(entry);
      const text = decode(this.#held.flatMap((each) => each.bytes));
      if (text.endsWith("\ufffd") && this.#held.length < LONGEST_PIECE) continue;
      const held = this.#held.splice(0);
      const logprob = held.reduce((sum, each) => sum + each.logprob, 0);
      const top = held[0].top_logprobs.map((other) => [decode(other.bytes), other.logprob]);
      reply.pieces.push({ text, logprob, first: reply.tokens - held.length, top });
    }
    const now = performance.now();
    this.#first ??= { time: now, tokens: reply.tokens };
    if (now > this.#first.time) reply.rate = (1000 * (reply.tokens - this.#first.tokens)) / (now - this.#first.time);
  }
}

const decode = (bytes) => new TextDecoder().decode(Uint8Array.from(bytes));
