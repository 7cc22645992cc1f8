// Prints zod's schemas by name. Given a file of arguments that were written under them, validates each.

const { readFileSync } = require("node:fs");
const { z: z4 } = require("zod");
const { z: z3 } = require("zod/v3");
const { zodToJsonSchema } = require("zod-to-json-schema");

// What both versions spell alike.
function common(z) {
  const small = z.number().int().gt(-50).lt(50);
  const place = z.object({ indoors: z.boolean() });
  const tree = z.object({ leaf: z.boolean(), left: z.lazy(() => tree).optional() });
  return {
    nullish: z.boolean().nullish(),
    nullable: z.string().max(5).nullable(),
    integer: z.number().int().min(0).max(1000),
    union: z.union([z.string(), small]),
    affixes: z.string().startsWith("a").endsWith("b"),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{4,9}$/),
    tuple: z.tuple([small, z.enum(["a", "b"])]),
    record: z.record(z.string(), small),
    "enum keys": z.record(z.enum(["a", "b"]), z.boolean()),
    tagged: z.discriminatedUnion("op", [z.object({ op: z.literal("halt") }), z.object({ op: z.literal("go"), small })]),
    repeated: z.object({ start: place, stops: z.array(place).min(1).max(2) }),
    recursive: tree,
    uuid: z.string().uuid(),
    email: z.string().email(),
  };
}

const only4 = {
  "safe integer": z4.int(),
  float64: z4.float64(),
  datetime: z4.iso.datetime(),
  time: z4.iso.time(),
  duration: z4.iso.duration(),
  hostname: z4.hostname(),
  ipv4: z4.ipv4(),
  cidr: z4.cidrv4(),
  base64: z4.base64(),
  "pattern keys": z4.record(z4.string().regex(/^k[0-9]$/), z4.boolean()),
  "tuple with a rest": z4.tuple([z4.boolean()], z4.null()),
  intersection: z4.intersection(z4.object({ a: z4.boolean() }), z4.object({ b: z4.boolean() })),
};

const cases = new Map();
for (const [name, type] of Object.entries({ ...common(z4), ...only4 })) {
  const parameters = z4.object({ v: type });
  cases.set(`${name}, zod 4`, [parameters, z4.toJSONSchema(parameters)]);
}
for (const [name, type] of Object.entries(common(z3))) {
  const parameters = z3.object({ v: type });
  cases.set(`${name}, zod 3`, [parameters, zodToJsonSchema(parameters)]);
}

if (process.argv.length === 2) {
  console.log(JSON.stringify(Object.fromEntries([...cases].map(([name, [, schema]]) => [name, schema]))));
} else {
  const samples = JSON.parse(readFileSync(process.argv[2], "utf8"));
  for (const sample of samples) {
    const { error } = cases.get(sample.name)[0].safeParse(sample.arguments);
    if (error) throw new Error(`wrong: ${JSON.stringify(sample)}: ${error}`);
  }
  console.log(`  zod takes all ${samples.length} calls under its ${cases.size} schemas`);
}
