// Keeps a page current by fetching it again, so that only the server renders.

import { localiseTimes } from "./page.js";

const shown = new Map();

export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

export async function whenVisible() {
  while (document.hidden) {
    await new Promise((done) => document.addEventListener("visibilitychange", done, { once: true }));
  }
}

export function showConnected(connected) {
  const text = connected ? "" : "The connection was lost. Trying again…";
  const toast = document.getElementById("connection");
  if (toast.textContent !== text) toast.textContent = text;
}

/** The page as it is now, or null if the service cannot be reached. */
export async function fetchPage() {
  try {
    const reply = await fetch(location.href, { headers: { Accept: "text/html", "X-Refresh": "1" } });
    if (reply.redirected || reply.status === 404) {
      location.reload(); // signed out, or deleted: the server says which
      return null;
    }
    const text = await reply.text();
    showConnected(reply.ok);
    return reply.ok ? new DOMParser().parseFromString(text, "text/html") : null;
  } catch {
    showConnected(false);
    return null;
  }
}

/** Takes over each element marked `data-live` that has changed. */
export function adopt(page) {
  document.title = page.title;
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const current = document.getElementById(fresh.id);
    const html = fresh.innerHTML.replaceAll(/name="once" value="\w+"/g, ""); // new at each render
    if (!current || shown.get(fresh.id) === html) continue;
    shown.set(fresh.id, html);
    localiseTimes(fresh);
    replaceKeepingState(current, fresh);
  }
}

function replaceKeepingState(current, fresh) {
  const focused = current.contains(document.activeElement) ? identity(document.activeElement) : null;
  const active = new Set([...current.querySelectorAll(":checked, details[open]")].map(identity));
  current.replaceChildren(...fresh.childNodes);
  for (const element of current.querySelectorAll("a, button, input, details, summary")) {
    const key = identity(element);
    if (active.has(key)) element[element.matches("input") ? "checked" : "open"] = true;
    if (key === focused) element.focus({ preventScroll: true });
  }
}

function identity(element) {
  const text = (element.querySelector("summary") ?? element).textContent;
  return element.id || `${element.tagName} ${element.getAttribute("href") ?? text}`;
}
