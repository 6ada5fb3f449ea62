// Keeps the curl command in step with the form.

const form = document.getElementById("spec");
const command = document.getElementById("curl");
let timer = 0;
let latest = 0;

async function update() {
  const body = new FormData(form);
  const samples = body.get("samples");
  body.set("samples", new File([], samples.name)); // only its name is needed
  body.set("action", "curl");
  const own = ++latest;
  let text = "# The service cannot be reached, so the command is not shown.";
  try {
    // `form.action` is the buttons of that name.
    const reply = await fetch(form.getAttribute("action"), { method: "POST", body });
    if (reply.ok && !reply.redirected) text = await reply.text();
  } catch {
    // the text above says so
  }
  if (own === latest) command.textContent = text;
}

form.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(update, 200);
});
