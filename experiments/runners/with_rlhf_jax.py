"""Our generation on a job. Our training runs through the ordinary command instead."""

from job import Clock, Job

from rlhf_jax import Policy

if __name__ == "__main__":
    job = Job.given()
    lengths = {"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens}
    policy = Policy.from_pretrained(job.model, dtype=job.dtype, **lengths)
    clock = Clock()
    for rows in job.batches:
        policy.generate([row["prompt"] for row in rows], responses_per_prompt=job.group)
        clock.lap()
