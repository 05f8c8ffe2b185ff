// A reply's tokens, coloured by probability. A click, a tap or the arrow keys show one's alternatives.

import { element, make } from "./dom.js";

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
const spell = (text) => (text.includes("\ufffd") ? "(part of a character)" : JSON.stringify(text));

/** Makes `box` show `pieces`, of which it may have the first already. */
export function showTokens(box, pieces) {
  if (box.firstChild?.piece !== pieces[0]) box.replaceChildren();
  while (box.children.length > pieces.length) box.lastChild.remove();
  for (const piece of pieces.slice(box.children.length)) {
    const others = piece.top.map(([text, logprob]) => `${percent(logprob)}  ${spell(text)}`);
    const title = [`${percent(piece.logprob)}  ${spell(piece.text)}`, "", ...others].join("\n");
    const span = make("span", { piece, title, tabIndex: box.firstChild ? -1 : 0 }, piece.text);
    span.style.setProperty("--p", Math.exp(piece.logprob));
    box.append(span);
  }
}

const log = element("log");
log.addEventListener("focusin", ({ target }) => {
  if (target.piece) Object.assign(element("alternatives"), { hidden: false, textContent: target.title });
});
log.addEventListener("focusout", () => (element("alternatives").hidden = true));
log.addEventListener("keydown", (event) => {
  const { target, key } = event;
  const next = { ArrowRight: target.nextElementSibling, ArrowLeft: target.previousElementSibling }[key];
  if (!target.piece || !next) return;
  event.preventDefault();
  next.focus();
});
