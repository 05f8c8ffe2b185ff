// Small pieces that every part of the page uses.

export const element = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => element(id).content.firstElementChild.cloneNode(true);

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page that is served over plain HTTP from another machine has no `clipboard`.
    const source = document.body.appendChild(make("textarea", { value: text }));
    source.select();
    document.execCommand("copy");
    source.remove();
    button.focus();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
