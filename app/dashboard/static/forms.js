// How every form is sent, and how it keeps what was typed.
//
// A form is posted in the background, so the browser's history holds no page that a reload or Back
// would post again. The server renders the form anew after an error or an added row, and that takes
// the old one's place. What was typed is kept for this entry of the history, in the tab's
// sessionStorage, until the tab is closed or the user signs out. A password is never stored there:
// it survives an error, but must be typed again once the user has left the page.

import { localiseTimes } from "./page.js";

const entry = history.state?.entry ?? `${Date.now()}-${Math.random()}`;
let busy = false;
let storing = null;

const keyOf = (form) => `form ${entry} ${form.getAttribute("id")}`;
const twinOf = (element, page) => page.getElementById(element.getAttribute("id"));

/** Gives `{ location }`, `{ page }` with the form rendered anew, or `{ problem }`. */
export async function post(form, fields) {
  const body = form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields);
  try {
    // `form.action` would be the buttons of that name.
    const reply = await fetch(form.getAttribute("action"), {
      method: "POST",
      headers: { Accept: "application/json" },
      body,
    });
    if (reply.status === 204) return { location: reply.headers.get("Location") };
    const text = await reply.text();
    if (reply.headers.get("Content-Type") === "application/problem+json") {
      return { problem: JSON.parse(text).detail };
    }
    const page = new DOMParser().parseFromString(text, "text/html");
    return twinOf(form, page) ? { page } : { problem: `The reply had the status ${reply.status}.` };
  } catch {
    return { problem: "The service could not be reached. Try again: nothing will be done twice." };
  }
}

export function complain(text) {
  const notice = Object.assign(document.createElement("p"), {
    id: "notice", className: "card notice failed", role: "alert", tabIndex: -1, textContent: text,
  });
  document.getElementById("notice")?.remove();
  document.getElementById("main").prepend(notice);
  notice.focus();
}

/** A press of a button waits for a file that is on its way, and is void if that gives false. */
export function holdUntil(promise) {
  storing = promise;
  promise.finally(() => storing === promise && (storing = null));
}

function replace(form, page) {
  const fresh = twinOf(form, page);
  // The server sends no secret back.
  for (const field of fresh.querySelectorAll("[data-secret]")) {
    field.value = twinOf(field, document).value;
  }
  for (const details of form.querySelectorAll("details[open][id]")) twinOf(details, page).open = true;
  localiseTimes(fresh);
  document.getElementById("notice")?.remove();
  document.title = page.title;
  fresh.setAttribute("autocomplete", "off");
  form.replaceWith(fresh);
  fresh.dispatchEvent(new Event("input", { bubbles: true }));
  fresh.querySelector("[autofocus]")?.focus();
}

async function send(form, fieldsOf) {
  const focused = document.activeElement;
  busy = form.inert = true;
  if ((await storing) === false) {
    busy = form.inert = false;
    return;
  }
  const { location: to, page, problem } = await post(form, fieldsOf());
  if (to) {
    // Back must find the form as it was sent, but its own page starts afresh.
    if (to === location.pathname + location.search) sessionStorage.removeItem(keyOf(form));
    if (form.getAttribute("id") === "logout") sessionStorage.clear();
    return location.assign(to);
  }
  busy = form.inert = false;
  if (page) replace(form, page);
  else complain(problem);
  if (document.activeElement === document.body) twinOf(focused, document)?.focus();
}

function save(form) {
  const fields = new FormData(form);
  fields.delete("csrf");
  for (const field of form.querySelectorAll("[type=file], [type=password]")) {
    fields.delete(field.name);
    if (field.type === "password" && (field.value || field.placeholder)) fields.set(field.name, "");
  }
  sessionStorage.setItem(keyOf(form), JSON.stringify([...fields]));
}

/** The form must not be sent without a password that it had, even an optional one. */
function askAgain(field) {
  const { required, placeholder } = field;
  Object.assign(field, { required: true, placeholder: "Type it again" });
  field.addEventListener("input", () => Object.assign(field, { required, placeholder }), { once: true });
}

function restore(form) {
  const saved = new Map(JSON.parse(sessionStorage.getItem(keyOf(form))) ?? []);
  if (!saved.size) return;
  if ("redrawn" in form.dataset) {
    // It may have had other rows, which only the server renders.
    const fields = new FormData();
    for (const [name, value] of saved) fields.set(name, value);
    fields.set("csrf", form.elements.csrf.value);
    fields.set("action", "show");
    return send(form, () => fields);
  }
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = saved.has(field.name);
    else if (!saved.has(field.name)) continue;
    else if (field.type === "password") askAgain(field);
    else field.value = saved.get(field.name);
  }
}

document.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (!("posted" in form.dataset)) return;
  event.preventDefault();
  if (busy) return;
  if ("kept" in form.dataset) save(form);
  send(form, () => {
    const fields = new FormData(form);
    if (submitter?.name) fields.set(submitter.name, submitter.value);
    return fields;
  });
});

// The second click of a double click may land on the next page, or on the next row's button.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("[data-posted] button")) event.preventDefault();
});

document.addEventListener("input", ({ target }) => {
  const form = target.closest("[data-kept]");
  if (form) save(form);
});

// Empty filters would clutter the address.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.role !== "search") return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  busy = false;
  for (const form of document.forms) {
    form.inert = false;
    if (form.role === "search") form.reset();
  }
});

const kept = document.querySelectorAll("form[data-kept]");
if (kept.length) {
  const mark = () => history.replaceState({ entry }, "");
  if (!history.state) mark();
  addEventListener("hashchange", mark);
}
for (const form of kept) {
  form.setAttribute("autocomplete", "off"); // or the browser would put back values of its own
  restore(form);
}
