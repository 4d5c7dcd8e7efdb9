// Updates a list in place, so that a refresh does not move the keyboard focus.

/**
 * Makes `parent` have one child for each of `items`, in order. A child is reused for as long as
 * its item's ID is listed. If the focused child is removed, `focusFallback` gets the focus.
 * @template {{id: string}} Item
 * @param {HTMLElement} parent
 * @param {Item[]} items
 * @param {{
 *   create: () => HTMLElement,
 *   update: (child: HTMLElement, item: Item) => void,
 *   focusFallback: HTMLElement,
 * }} options
 */
export function updateKeyedList(parent, items, { create, update, focusFallback }) {
  const oldChildren = /** @type {HTMLElement[]} */ ([...parent.children]);
  const unusedChildren = new Map(oldChildren.map((child) => [child.dataset.id, child]));
  const focusedChild = oldChildren.find((child) => child.contains(document.activeElement));

  const children = items.map((item) => {
    const child = unusedChildren.get(item.id) ?? create();
    unusedChildren.delete(item.id);
    child.dataset.id = item.id;
    update(child, item);
    return child;
  });
  for (const child of unusedChildren.values()) {
    if (child === focusedChild) focusFallback.focus({ preventScroll: true });
    child.remove();
  }

  // Moving an element blurs it, so the other children move around the focused one.
  let nextChild = parent.firstElementChild;
  for (const child of children) {
    if (child === nextChild || child === focusedChild) nextChild = child.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}
