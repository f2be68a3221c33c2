/** Text goes in as text, never as markup: much of it comes from a user or a model. */
export function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

/** Fills a select. Its first option is the default, and stays. */
export function offer(select, options, preferred) {
  select.replaceChildren(select.options[0], ...options);
  select.value = options.some(({ value }) => value === preferred) ? preferred : "";
}
