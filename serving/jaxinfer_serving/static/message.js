// One message on the page. `actions` has `retry()` and `edit(text)`.

import { copy, fromTemplate, make } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { showTokens } from "./tokens.js";

export class MessageView {
  #message;

  constructor(message, actions) {
    this.#message = message;
    this.root = fromTemplate(message.role);
    this.#part(".copy").onclick = (event) => copy(message.content, event.target);
    this.#part(".edit").onclick = () => this.#openEditor(actions.edit);
    if (message.role === "user") {
      this.#part(".text").textContent = message.content;
      this.#part(".images").append(...message.images.map((src) => make("img", { src, alt: "Attached image" })));
    } else {
      this.#part(".retry").onclick = actions.retry;
      this.update();
    }
  }

  /** Show a reply as it now stands. */
  update() {
    const { content, reasoning, pieces, tokens, reasoningTokens, rate, note, error } = this.#message;
    const fold = this.#part(".reasoning");
    fold.hidden = !reasoning;
    if (content && !this.#part(".content").hasChildNodes()) fold.open = false;
    this.#part(".thought").textContent = reasoning;
    this.#part(".content").replaceChildren(renderMarkdown(content));
    showTokens(this.#part(".reasoning .tokens"), pieces.filter((piece) => piece.first < reasoningTokens));
    showTokens(this.#part(".answer .tokens"), pieces.filter((piece) => piece.first >= reasoningTokens));
    this.root.classList.toggle("scored", pieces.length > 0);
    Object.assign(this.#part(".error"), { hidden: !error, textContent: error });
    const count = tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
    this.#part(".speed").textContent = [count, rate && `${rate.toFixed(1)} tokens/s`, note].filter(Boolean).join(" · ");
  }

  #openEditor(save) {
    const [form, button] = [fromTemplate("editor"), this.#part(".edit")];
    const close = () => {
      form.replaceWith(this.root);
      button.focus();
    };
    form.text.value = this.#message.content;
    form.onreset = close;
    form.onkeydown = (event) => {
      if (event.key === "Escape") close();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      save(form.text.value);
    };
    this.root.replaceWith(form);
    form.text.focus();
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
