// What a page is given: its place in the document, and refreshing that ends when the reader leaves.

import { h, update } from "./dom.js";
import { card, empty, notice, prose } from "./widgets.js";

const REFRESH_MS = 2000;

export function showAlert(message) {
  const dismiss = h("button", { onclick: () => showAlert(null) }, "Dismiss");
  update(document.getElementById("alert"), message && notice("bad", null, h("p", {}, prose(message)), dismiss));
}

export class Page {
  #leaving = new AbortController();
  #wakers = new Set();
  #onSignedOut;
  #isCutOff = false;

  constructor({ user, id, query, onSignedOut }) {
    Object.assign(this, { user, id, query, element: h("div"), signal: this.#leaving.signal });
    this.#onSignedOut = onSignedOut;
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.signal });
  }

  leave() {
    this.#leaving.abort();
    this.refresh();
  }

  setTitle(title) {
    if (!this.signal.aborted) document.title = `${title} · taod`;
  }

  /** Adds an empty part to the page, to be filled with `update`. */
  slot() {
    return this.element.appendChild(h("div"));
  }

  /** Runs `task` now and then again and again, but not while the tab is hidden, until it returns true. */
  async keepDoing(task, interval = REFRESH_MS) {
    while (!this.signal.aborted) {
      let wake;
      const woken = new Promise((resolve) => this.#wakers.add((wake = resolve)));
      try {
        if (!document.hidden && (await task())) return;
        if (this.#isCutOff && !document.hidden) showAlert(null);
        this.#isCutOff &&= document.hidden;
      } catch (error) {
        if (!this.signal.aborted) this.#fail(error);
      }
      const timer = setTimeout(wake, interval);
      await woken;
      clearTimeout(timer);
      this.#wakers.delete(wake);
    }
  }

  refresh() {
    for (const wake of this.#wakers) wake();
  }

  /** An event handler that does `deed`, shows its refusal if any, and refreshes the page. */
  action(deed) {
    return async (event) => {
      if (event.type === "submit") event.preventDefault();
      showAlert(null);
      try {
        await deed(event);
      } catch (error) {
        showAlert(error.message);
      }
      this.refresh();
    };
  }

  #fail(error) {
    if (error.status === 401) return this.#onSignedOut();
    if (error.status >= 400 && error.status < 500) {
      this.leave();
      const back = h("a", { href: "#/" }, "Back to the jobs");
      return this.element.replaceChildren(card(null, empty("Not available", [error.message, ". ", back])));
    }
    if (error.status === undefined) console.error(error);
    this.#isCutOff = true;
    showAlert(`${error.message} Trying again.`);
  }
}
