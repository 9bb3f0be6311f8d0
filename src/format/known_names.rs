//! The names that every segment's dictionary starts with. Spelled out, they would double the size
//! of a short recording.
//!
//! The list is part of format 2, and never changes. A name that isn't in it is added by the chunk
//! that first uses it.

const KNOWN_NAMES: &str = "\
    segment perf timer dwarf fp none run number start epoch recorder target kernel engine stacks \
     no_kernel per_task labels name value events unit ns count hertz period measured precision \
     status end lost lost_tasks throttled finished import_whole import_skipped totals wanted \
     running skipped repeats modules file unread vdso jit unknown no_stack instrumentation kind \
     path id size time processes pid threads process tid process_names thread_names thread frames \
     module address version parent frame joins stack callers causes sleep io lock child preempted \
     other object caveats text files crc functions line variant named sources lines problems \
     chains places function samples weight cpu event length cause longest waits open_waits over \
     markers begin request request_end field fail section point wait gap nothing open enter exit \
     close identify first second marker_texts marker_costs marker_losses problem calls caller \
     callee tail counted_processes counted_modules all exports minimal level counted uncounted \
     short jumped_into unmovable reason call_losses";

pub fn known_names() -> impl Iterator<Item = &'static str> {
    KNOWN_NAMES.split(' ')
}
