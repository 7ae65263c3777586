// The conversation as it is shown.

import { byId, element } from "./dom.js";

const FOLLOW_WITHIN_PX = 48;
const list = byId("turns");

export const clearTurns = () => list.replaceChildren();

export function showQuestion(text) {
  list.append(turn("user", "You:", element("p", "text", text)));
  list.scrollTop = list.scrollHeight;
}

export class AnswerView {
  #text = new Text();
  #reasoning = new Text();
  #details = element("details", "", element("summary", "", "Reasoning"), element("p", "", this.#reasoning));
  #node = turn("assistant", "Model:", this.#details, element("p", "text", this.#text));

  constructor() {
    this.#details.hidden = this.#details.open = true;
    this.#node.setAttribute("aria-busy", true);
    following(() => list.append(this.#node));
  }

  get text() {
    return this.#text.data;
  }

  add({ content = "", reasoning = "" }) {
    following(() => {
      this.#text.appendData(content);
      this.#reasoning.appendData(reasoning);
      this.#details.hidden = !this.#reasoning.length;
    });
  }

  end(note, isError) {
    this.#node.removeAttribute("aria-busy");
    following(() => this.#node.append(element("footer", isError ? "muted error" : "muted", note)));
    byId("spoken").textContent = `${this.text} ${note}`; // once and whole, not token by token
  }
}

function turn(role, speaker, ...parts) {
  const node = element("div", `turn ${role}`, element("span", "unseen", speaker), ...parts);
  node.querySelector(".text").dir = "auto";
  return node;
}

/** Keeps the end in view, unless the reader has scrolled up. */
function following(change) {
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_WITHIN_PX;
  change();
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
}
