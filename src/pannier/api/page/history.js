// Keeps conversations in the browser's IndexedDB. Their titles are kept apart too, so listing them reads no picture.

let opening = null;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

async function transaction(mode) {
  opening ??= settled(
    Object.assign(indexedDB.open(`pannier ${location.pathname}`), {
      onupgradeneeded: ({ target: { result } }) => {
        for (const name of ["titles", "chats"]) result.createObjectStore(name, { keyPath: "id" });
      },
    }),
  );
  const opened = (await opening).transaction(["titles", "chats"], mode);
  return { titles: opened.objectStore("titles"), chats: opened.objectStore("chats"), done: () => settled(opened) };
}

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** Newest first. */
export async function listChats() {
  const { titles } = await transaction("readonly");
  return (await settled(titles.getAll())).sort((a, b) => b.updated - a.updated);
}

export async function loadChat(id) {
  return settled((await transaction("readonly")).chats.get(id));
}

/** If another tab has changed the conversation since it was read, both versions are kept: this one gets a new id. */
export async function saveChat(chat) {
  const { titles, chats, done } = await transaction("readwrite");
  const stored = await settled(titles.get(chat.id));
  const id = stored && stored.updated !== chat.updated ? newId() : chat.id;
  const updated = Math.max(Date.now(), (chat.updated ?? 0) + 1);
  titles.put({ id, updated, owner: chat.owner, title: chat.title });
  chats.put({ ...chat, id, updated });
  await done();
  Object.assign(chat, { id, updated });
}

export async function deleteChat(id) {
  const { titles, chats, done } = await transaction("readwrite");
  for (const store of [titles, chats]) store.delete(id);
  await done();
}
