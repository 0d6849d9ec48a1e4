// JSON values in the browser. The 1 in their keys is the version of their format.

function storeIn(area) {
  return {
    get: (name) => JSON.parse(area.getItem(`delphi.1.${name}`)),
    set: (name, value) => area.setItem(`delphi.1.${name}`, JSON.stringify(value)),
    remove: (name) => area.removeItem(`delphi.1.${name}`),
  };
}

/** Outlives a reload, but not the tab. */
export const forTab = storeIn(sessionStorage);
export const forGood = storeIn(localStorage);
