// What every page gains from JavaScript: local times, and buttons that copy.

const local = new Intl.DateTimeFormat("en", {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});
const localDay = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

export function localiseTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const thisYear = time.getFullYear() === new Date().getFullYear();
    element.title = time.toString();
    element.textContent = (thisYear ? local : localDay).format(time);
  }
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copies);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // Plain HTTP has no clipboard, except on localhost.
    getSelection().selectAllChildren(source);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

localiseTimes(document);
document.addEventListener("click", ({ target }) => {
  if (target.dataset?.copies) copy(target);
});
