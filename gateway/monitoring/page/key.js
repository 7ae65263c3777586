// The API key: asked for after a 401, and kept for this tab only.

import { byId, setText } from "./dom.js";

const SLOT = `headrace-key ${location.pathname}`;
const form = byId("key-form");
const input = byId("key");
const forget = byId("forget-key");

let key = withStorage((storage) => storage.getItem(SLOT)) ?? "";

export const currentKey = () => key;
export const needsKey = () => key !== "" || !form.hidden;

export function askForKey(reason) {
  setText(byId("key-reason"), key ? reason : "This server asks for one.");
  if (!form.hidden) return;
  form.hidden = false;
  input.focus();
}

export function startKeyForm(onChange) {
  function keep(value) {
    key = value;
    withStorage((storage) => (key ? storage.setItem(SLOT, key) : storage.removeItem(SLOT)));
    form.reset();
    form.hidden = true;
    forget.hidden = !key;
    byId("message").focus();
    onChange();
  }

  forget.hidden = !key;
  forget.addEventListener("click", () => keep(""));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    keep(input.value.trim());
  });
}

/** A browser may forbid storage. The key then lasts until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
