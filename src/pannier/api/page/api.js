// Requests to the server, with the user's key. Every address is relative, so a proxy may put the page under any prefix.

const KEY = `key ${location.pathname}`;

export class Refusal extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const storages = ["sessionStorage", "localStorage"].map((name) => {
  try {
    return window[name];
  } catch {
    return null; // the browser is set to let pages keep nothing
  }
});
let key = storages.map((storage) => storage?.getItem(KEY)).find(Boolean) ?? "";

export const hasKey = () => Boolean(key);

export function useKey(text, remember = false) {
  key = text;
  for (const storage of storages) storage?.removeItem(KEY);
  if (key) storages[Number(remember)]?.setItem(KEY, key);
}

export async function request(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const options = { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" };
  const reply = await fetch(path, options).catch((error) => {
    throw signal?.aborted
      ? error
      : new Refusal("The server could not be reached. Check the connection, and try again.");
  });
  if (reply.ok) return reply;
  const said = await reply.json().catch(() => null);
  const message = typeof said?.error === "string" ? said.error : `A proxy answered with status ${reply.status}.`;
  throw new Refusal(message, reply.status);
}

/** Yields each line of a streamed reply, up to the one that `isLast`. A stream that ends sooner was cut. */
export async function* stream(path, body, signal, isLast) {
  const reader = (await request(path, { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  const cut = new Refusal("The connection to the server was lost before the end. Try again.");
  let pending = "";
  let finished = false;
  while (true) {
    const { value, done } = await reader.read().catch((error) => Promise.reject(signal?.aborted ? error : cut));
    const lines = (pending + (value ?? "")).split("\n");
    pending = lines.pop();
    for (const line of lines.filter(Boolean)) {
      const step = JSON.parse(line);
      if (step.error) throw new Refusal(step.error);
      finished ||= isLast(step);
      yield step;
    }
    if (done && finished) return;
    if (done) throw cut;
  }
}

/** Returns a function that runs tasks one after another. A browser opens only six connections to a server. */
export function queue() {
  let last = Promise.resolve();
  return (task) => (last = last.then(task, task));
}
