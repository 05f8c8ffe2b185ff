// One assistant turn on the page. Whatever the model wrote enters as a text node, never as markup.

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

export class Reply {
  content = "";
  #tokens = 0;
  #first = null; // when the first tokens came, and how many: reading the prompt is no part of the speed
  #speed = "";
  #decoder = new TextDecoder(); // a character may be split over tokens

  constructor(parent) {
    this.root = document.getElementById("reply").content.firstElementChild.cloneNode(true);
    parent.append(this.root);
  }

  add({ delta, logprobs, finish_reason }) {
    const reasoning = this.#part(".reasoning");
    if (delta.reasoning_content) {
      reasoning.hidden = false;
      reasoning.lastElementChild.append(delta.reasoning_content);
    }
    if (delta.content) {
      if (!this.content) reasoning.open = false;
      this.content += delta.content;
      this.#part(".content").append(delta.content);
    }
    if (logprobs?.content.length) this.#addTokens(logprobs.content);
    if (finish_reason === "length") this.note("token limit reached");
  }

  note(text) {
    this.#part(".speed").textContent = [this.#speed, text].filter(Boolean).join(" · ");
  }

  fail(message) {
    Object.assign(this.#part(".error"), { hidden: false, textContent: message });
  }

  #addTokens(entries) {
    for (const { bytes, logprob, top_logprobs } of entries) {
      const span = document.createElement("span");
      span.textContent = this.#decoder.decode(Uint8Array.from(bytes), { stream: true });
      span.style.setProperty("--p", Math.exp(logprob));
      const others = top_logprobs.map((top) => `${percent(top.logprob)}  ${JSON.stringify(top.token)}`);
      span.title = [percent(logprob), "", ...others].join("\n");
      this.#part(".tokens").append(span);
    }
    this.#tokens += entries.length;
    const now = performance.now();
    this.#first ??= { time: now, tokens: this.#tokens };
    const rate = (1000 * (this.#tokens - this.#first.tokens)) / (now - this.#first.time);
    this.#speed = `${this.#tokens} tokens` + (rate > 0 && rate < Infinity ? ` · ${rate.toFixed(1)} tokens/s` : "");
    this.note();
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
