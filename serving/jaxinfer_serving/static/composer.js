// The box for the next question, and the images that go with it.

import { element, make } from "./dom.js";

let images = []; // data URLs

function showImages() {
  const thumbnail = (src, index) => {
    const button = make("button", { type: "button", ariaLabel: "Remove image" }, make("img", { src, alt: "" }));
    button.onclick = () => {
      images.splice(index, 1);
      showImages();
    };
    return button;
  };
  element("attached").replaceChildren(...images.map(thumbnail));
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => {
      images.push(reader.result);
      showImages();
    };
    reader.readAsDataURL(file);
  }
}

/** `ask` gets each question, and says whether it took it. */
export function onQuestion(ask) {
  element("composer").onsubmit = (event) => {
    event.preventDefault();
    const content = element("prompt").value;
    if (!(content.trim() || images.length) || !ask({ role: "user", content, images })) return;
    [element("prompt").value, images] = ["", []];
    showImages();
    element("prompt").focus();
  };
}

element("prompt").onkeydown = (event) => {
  const onPhone = matchMedia("(pointer: coarse)").matches; // whose keyboard has no other way to start a line
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || onPhone) return;
  event.preventDefault();
  element("composer").requestSubmit();
};
element("prompt").onpaste = (event) => {
  if (!element("attach").hidden) attach([...event.clipboardData.files].filter((file) => file.type.startsWith("image/")));
};
element("attach").onclick = () => element("files").click();
element("files").onchange = (event) => {
  attach([...event.target.files]);
  event.target.value = "";
};
