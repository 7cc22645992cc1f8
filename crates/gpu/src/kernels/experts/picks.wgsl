const CHOSEN = {{ routed.chosen }}u;
const EXPERTS = {{ routed.experts }}u;

#if routed.route
fn expert_of(pick: u32) -> u32 { return number({{ routed.route }}(at_of(pick / CHOSEN, pick % CHOSEN)), EXPERTS); }
#endif
