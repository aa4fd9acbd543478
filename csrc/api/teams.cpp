// The arithmetic of NCCL's device API, which has no way to return an error. No rank can load or
// store in another's buffers, so each is alone in its "LSA" team, and one rail has them all.
#include "api/handle.h"

ncclTeam_t ncclTeamWorld(ncclComm_t comm) {
  return comm ? ncclTeam_t{comm->size(), comm->rank(), 1} : ncclTeam_t{};
}

ncclTeam_t ncclTeamLsa(ncclComm_t comm) { return comm ? ncclTeam_t{1, 0, 1} : ncclTeam_t{}; }

ncclTeam_t ncclTeamRail(ncclComm_t comm) { return ncclTeamWorld(comm); }

int ncclTeamRankToLsa(ncclComm_t, ncclTeam_t team, int rank) {
  return (rank - team.rank) * team.stride;
}

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
  return ncclTeamWorld(comm).rank + ncclTeamRankToLsa(comm, team, rank);
}

// A slot carries 8 bytes.
int ncclLLA2ACalcSlots(int maxElts, int maxEltSize) { return maxElts * ((maxEltSize + 7) / 8); }
