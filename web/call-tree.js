// Trees in preorder, held in typed arrays. A subtree is the range from its node to that node's `end`.

/**
 * Node 0 is the root, which stands for everything.
 * @typedef {{ parent: Int32Array, end: Int32Array, key: Int32Array }} Tree
 */

/** @param {Int32Array} parent by node, in preorder @param {Int32Array} key @returns {Tree} */
export function treeOf(parent, key) {
  const end = new Int32Array(parent.length);
  for (let node = parent.length - 1; node >= 0; node--) {
    end[node] ||= node + 1;
    end[parent[node]] ||= end[node];
  }
  return { parent, end, key };
}

/**
 * Merges a tree of frames into a tree of functions, and tells where each of its nodes went.
 * @param {Tree} stacks
 * @param {number[][]} functions by key of `stacks`, outermost first
 * @param {boolean} foldsRecursion leaves out what lies between two calls of one function
 */
export function mergeByFunction(stacks, functions, foldsRecursion = false) {
  let most = 1;
  for (let node = 1; node < stacks.key.length; node++) most += functions[stacks.key[node]].length;
  const [parents, keys, callOf] = [new Int32Array(most), new Int32Array(most), new Int32Array(stacks.key.length)];
  // A Map is ten times slower than this open-addressed table.
  const bits = Math.ceil(Math.log2(most * 1.5));
  const slots = new Int32Array(2 ** bits);
  let count = 1;
  for (let node = 1; node < callOf.length; node++) {
    let at = callOf[stacks.parent[node]];
    for (const key of functions[stacks.key[node]]) {
      let earlier = foldsRecursion ? at : 0;
      while (earlier > 0 && keys[earlier] !== key) earlier = parents[earlier];
      if (earlier > 0) {
        at = earlier;
        continue;
      }
      let slot = Math.imul(Math.imul(key, 0x85ebca6b) + at, 0x9e3779b1) >>> (32 - bits);
      while (slots[slot] && (parents[slots[slot]] !== at || keys[slots[slot]] !== key))
        slot = (slot + 1) % slots.length;
      if (!slots[slot]) {
        parents[count] = at;
        keys[count] = key;
        slots[slot] = count++;
      }
      at = slots[slot];
    }
    callOf[node] = at;
  }

  const sizes = new Int32Array(count).fill(1);
  for (let node = count - 1; node > 0; node--) sizes[parents[node]] += sizes[node];
  const [number, free, parent, key] = [0, 1, 0, -1].map((start) => new Int32Array(count).fill(start));
  for (let node = 1; node < count; node++) {
    number[node] = free[parents[node]];
    free[parents[node]] += sizes[node];
    free[node] = number[node] + 1;
    parent[number[node]] = number[parents[node]];
    key[number[node]] = keys[node];
  }
  return { calls: treeOf(parent, key), callOf: callOf.map((node) => number[node]) };
}

/** Each node's cost with everything below it. @param {Tree} tree @param {Float64Array} endings */
export function totalsOf({ parent }, endings) {
  const totals = endings.slice();
  for (let node = totals.length - 1; node > 0; node--) totals[parent[node]] += totals[node];
  return totals;
}

/** Those that cost something, the costliest first. @param {Tree} tree @param {Float64Array} totals @param {number} node */
export function childrenOf({ end }, totals, node) {
  const children = [];
  for (let child = node + 1; child < end[node]; child = end[child]) if (totals[child] > 0) children.push(child);
  return children.sort((a, b) => totals[b] - totals[a]);
}

/**
 * Sums total costs by group. Only a group's outermost nodes count, so recursion counts a sample once.
 * @param {Tree} tree
 * @param {Float64Array} totals
 * @param {number} groups how many there are
 * @param {(node: number) => number} groupOf negative for none
 */
export function sumOutermost({ end }, totals, groups, groupOf) {
  const [sums, coveredUntil] = [new Float64Array(groups), new Int32Array(groups)];
  for (let node = 1; node < totals.length; node = totals[node] > 0 ? node + 1 : end[node]) {
    const group = groupOf(node);
    if (group >= 0 && node >= coveredUntil[group]) {
      sums[group] += totals[node];
      coveredUntil[group] = end[node];
    }
  }
  return sums;
}
