//! Decodes images, and cuts them into the patches that a tower reads.
