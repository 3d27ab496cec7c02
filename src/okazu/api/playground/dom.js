// Small helpers for the document.
export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const scrollToEnd = () => scrollTo(0, document.documentElement.scrollHeight);

// The page's scroll padding keeps it clear of the prompt box.
export const reveal = (part) => part.scrollIntoView({ block: "nearest" });

// A reader who is at the end of the chat stays there while `change` makes it longer.
export function following(change) {
  const wasAtEnd = innerHeight + scrollY > document.documentElement.scrollHeight - 80;
  change();
  if (wasAtEnd && !$("chat").hidden) scrollToEnd();
}

export async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // A page on plain HTTP has no clipboard, unless it is on localhost.
    const box = button.parentNode.appendChild(element("textarea", { value: text, className: "unseen" }));
    box.select();
    document.execCommand("copy");
    box.remove();
  }
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), 2000);
}
