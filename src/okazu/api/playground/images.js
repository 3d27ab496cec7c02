// The images that go with the next prompt. Each is sent as its file has it, as a client would.

import { $, element } from "./dom.js";
import { save, saved } from "./saved.js";

const KINDS = ["image/png", "image/jpeg", "image/webp"];

export const thumbnails = (images = []) => images.map((src, index) => element("img", { src, alt: `Image ${index + 1}` }));

export function userMessage(text, images = []) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

export function setImages(images) {
  saved.images = images;
  const removable = (picture, index) => {
    const onclick = () => {
      setImages(images.toSpliced(index, 1));
      $("prompt").focus({ preventScroll: true });
    };
    return element("button", { type: "button", ariaLabel: `Remove image ${index + 1}`, onclick }, picture, "×");
  };
  $("attached").replaceChildren(...thumbnails(images).map(removable));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  $("problem").textContent = "";
  for (const file of files) {
    const url = KINDS.includes(file.type) && (await dataUrl(file).catch(() => null));
    if (url) setImages([...saved.images, url]);
    else $("problem").textContent = `${file.name} is no PNG, JPEG or WebP that can be read. Save it as one of these.`;
  }
  save();
}

function take(event, files) {
  if ($("attach").hidden || !files.length) return;
  event.preventDefault();
  attach([...files]);
}

$("attach").onclick = () => $("files").click();
$("files").accept = KINDS.join();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
  $("prompt").focus({ preventScroll: true });
};
// A copy from a spreadsheet has a picture of its text too.
$("prompt").addEventListener("paste", (event) => {
  if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData.files);
});
addEventListener("dragover", (event) => !$("attach").hidden && event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => take(event, event.dataTransfer.files));
setImages(saved.images);
