// A model's Markdown as elements. HTML in it stays text, a picture becomes a link, and the result is sanitised.

import { copy, make } from "./dom.js";
import { Marked } from "./vendor/marked.esm.js";
import DOMPurify from "./vendor/purify.es.mjs";

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "href", "start", "title"],
  RETURN_DOM_FRAGMENT: true,
};

export function renderMarkdown(text) {
  const fragment = DOMPurify.sanitize(marked.parse(text), ALLOWED);
  for (const block of fragment.children) block.dir = "auto";
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of fragment.querySelectorAll("pre")) {
    const button = make("button", { type: "button", ariaLabel: "Copy code" }, "Copy");
    button.onclick = () => copy(code.textContent.replace(/\n$/, ""), button);
    const frame = make("div", { className: "code", dir: "ltr" }, button);
    code.replaceWith(frame);
    frame.append(code);
  }
  return fragment;
}
