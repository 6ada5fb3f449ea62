// Sends a file as soon as it is dropped or chosen, and shows how far it is.

const form = document.getElementById("drop");
const input = form.elements.model;
const [sending, sent, stop, error] = ["sending", "sent", "stop", "e-model"].map((id) =>
  document.getElementById(id),
);
const bar = sending.querySelector("progress");
let request = null;

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 3);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

function end(message) {
  request = null;
  sending.hidden = true;
  input.value = ""; // or choosing the same file again would not be a change
  error.textContent = message;
}

function send(file) {
  request?.abort();
  const limit = Number(form.dataset.limit);
  // A browser shows the service's early refusal only as a broken connection.
  if (file.size > limit) return end(`${file.name} is ${size(file.size)}; the limit is ${size(limit)}.`);

  const show = (share) => {
    bar.value = share;
    sent.textContent = `${file.name}: ${Math.floor(share * 100)}% of ${size(file.size)}`;
  };
  const own = (request = new XMLHttpRequest()); // fetch does not tell an upload's progress
  own.open("POST", form.action);
  own.setRequestHeader("Accept", "application/json");
  own.responseType = "json";
  own.upload.onprogress = ({ loaded, total }) => show(loaded / total);
  own.onabort = () => end("");
  own.onerror = () => end(`${file.name} could not be read, or the connection was lost. Try again.`);
  own.onload = () => {
    if (own.status === 204) location.assign(own.getResponseHeader("Location"));
    else end(own.response?.detail ?? `The upload was refused with status ${own.status}.`);
  };
  const body = new FormData();
  body.append("model", file);
  error.textContent = "";
  sending.hidden = false;
  show(0);
  own.send(body);
}

document.getElementById("send").hidden = true;
input.addEventListener("change", () => input.files.length && send(input.files[0]));
stop.addEventListener("click", () => request?.abort());
addEventListener("pageshow", ({ persisted }) => persisted && end(""));

// The whole window takes the drop: a near miss would make the browser leave the page.
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  form.classList.add("over");
});
document.addEventListener("dragleave", () => form.classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  form.classList.remove("over");
  const { files } = event.dataTransfer;
  if (files.length > 1) error.textContent = "Drop one file at a time.";
  else if (files.length) send(files[0]);
});
