# shellcheck shell=bash
# The configuration of record. millrace measures memory, threads, drives and the card
# by itself, so the record is that nothing is tuned.

# These would make a run differ from the record.
unset K3_DEV K3_DSPARK K3_UAG_DRAFT K3_NGRAM_DRAFT K3_SPEC_DEPTH
unset K3_REASONING_EFFORT K3_CHAT_THINKING
export K3_SPINE=int8

MILLRACE=${MILLRACE:-millrace}
REPETITIONS=${REPETITIONS:-3}
WORKLOADS=${WORKLOADS:-FRANCE,TG128,TG512,PP512,G1,G2,G3}
LADDER_WORKLOADS=${LADDER_WORKLOADS:-TG128,PP512}
# One drive and little memory take hours for the longest workload.
TIMEOUT_S=${TIMEOUT_S:-14400}
