// With zod installed: node zod_schemas.mjs > zod_schemas.json
import { z } from "zod";

const Tree = z.object({ name: z.string(), get children() { return z.array(Tree); } });
const tagged = (tag, more) => z.object({ kind: z.literal(tag), ...more });

// A type, a value that zod takes, and one that it refuses.
const cases = {
  email: [z.email(), "a.b@example.com", ".a@example.com"],
  uuid: [z.uuidv4(), "7b1f0c52-3f0e-4c7a-9a55-0d5f3c1b2a90", "7b1f"],
  cuid2: [z.cuid2(), "tz4a98xx", "A!"],
  emoji: [z.emoji(), "🐎", "horse"],
  base64: [z.base64(), "YQ==", "Y"],
  hostname: [z.hostname(), "example.com", "-a"],
  time: [z.iso.time(), "10:15", "25:00"],
  duration: [z.iso.duration(), "P1DT2H", "P"],
  prefix: [z.string().startsWith("a").endsWith("z"), "abz", "ab"],
  password: [z.string().regex(/^(?=.*\d)(?=.*[a-z]).{4,}$/), "ab12", "abcd"],
  tagged: [z.discriminatedUnion("kind", [tagged("a"), tagged("b", { n: z.int() })]), { kind: "b", n: 1 }, { kind: "b" }],
  tuple: [z.tuple([z.string()], z.boolean()), ["a", true], ["a", 1]],
  record: [z.record(z.enum(["x", "y"]), z.int()), { x: 1, y: 2 }, { x: 1, y: 2, z: 3 }],
  keys: [z.record(z.string().regex(/^k\d$/), z.boolean()), { k1: true }, { a: true }],
  never: [z.array(z.never()), [], [1]],
  cents: [z.number().positive().multipleOf(0.01), 1.25, 0],
  tree: [Tree, { name: "a", children: [{ name: "b", children: [] }] }, { name: "a", children: [1] }],
};

const lines = Object.entries(cases).flatMap(([name, [type, good, bad]]) => {
  if (!type.safeParse(good).success || type.safeParse(bad).success) throw new Error(name);
  const targets = ["tuple", "cents", "tree"].includes(name) ? ["draft-2020-12", "draft-4"] : ["draft-2020-12"];
  return targets.map((target) => {
    const schema = z.toJSONSchema(z.object({ x: type }), { target });
    return `"${name} ${target}": ${JSON.stringify([schema, good, bad])}`;
  });
});
console.log(`{\n${lines.join(",\n")}\n}`);
