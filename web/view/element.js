/** Text goes in as text, never as markup: much of it comes from a user or a model. */
export function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}
