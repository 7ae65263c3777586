// A request as a command for a POSIX shell.

import { urlOf } from "./api.js";
import { byId } from "./dom.js";
import { needsKey } from "./key.js";

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export async function copyAsCurl(path, body) {
  const field = byId("curl-command");
  field.value = [
    `curl -N ${quote(urlOf(path))}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey() ? ['-H "Authorization: Bearer $HEADRACE_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
  byId("curl").showModal();
  field.select();
  field.scrollTop = 0;
  byId("curl-title").textContent = (await copy(field.value)) ? "Copied to the clipboard" : "Copy this command";
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return document.execCommand("copy"); // Plain HTTP has no `navigator.clipboard`; this copies the selection.
  }
}
